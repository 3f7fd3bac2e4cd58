package cli

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
)

func (a *app) detachCommand() *cobra.Command {
	var (
		req   api.DetachRequest
		grace time.Duration
	)
	cmd := &cobra.Command{
		Use:   "detach {POD | --id ID | --all}",
		Short: "Take hot-plugged GPUs back",
		Long:  "Take hot-plugged GPUs back. Without --gpu, all that were hot-plugged into the pod.\n\n" + podHelp + detachHelp,
		Example: `  gpuhotplugctl detach notebook
  gpuhotplugctl detach ml/trainer --gpu 0,3 --force
  gpuhotplugctl detach --all`,
		Args: atMost(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := aimDetach(&req, args); err != nil {
				return err
			}
			if cmd.Flags().Changed("grace") {
				req.Grace = new(api.Duration(grace))
			}
			result, err := a.client().Detach(cmd.Context(), req)
			if err != nil {
				return err
			}
			a.printChange(result)
			if len(result.Attachments) == 0 {
				a.notef("No hot-plugged GPUs to detach.")
			}
			return nil
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&req.Namespace, "namespace", "n", "", "the pod's `namespace` (default \"default\")")
	flags.StringVarP(&req.Container, "container", "c", "", "only from the container of this `name`")
	flags.StringArrayVar(&req.GPUs, "gpu", nil, "only this `GPU`: a UUID, a UUID prefix, an index or a PCI bus ID; repeat it, or separate with commas")
	flags.StringArrayVar(&req.IDs, "id", nil, "only the attachment with this `ID`, as list -o json shows it; repeat it for more")
	flags.BoolVar(&req.All, "all", false, "empty the node")
	flags.BoolVar(&req.Force, "force", false, "end the container's processes that hold the GPUs")
	flags.DurationVar(&grace, "grace", 10*time.Second, "time between SIGTERM and SIGKILL, with --force")
	addRequestID(cmd, &req.RequestID)
	return cmd
}

func aimDetach(req *api.DetachRequest, args []string) (err error) {
	if req.GPUs, err = splitGPUs(req.GPUs); err != nil {
		return err
	}
	switch forPod := len(args) > 0 || req.Namespace != "" || req.Container != "" || req.GPUs != nil; {
	case req.All && (forPod || req.IDs != nil):
		return errors.New("--all empties the whole node, so it takes no POD, -n, -c, --gpu or --id: leave out one or the other")
	case req.IDs != nil && forPod:
		return errors.New("--id names an attachment by itself, so it takes no POD, -n, -c or --gpu: leave out one or the other")
	case req.All || req.IDs != nil:
		return nil
	case len(args) == 0:
		return errors.New("name the pod to detach from, or empty the node with --all")
	}
	req.Namespace, req.Pod, err = splitPod(args[0], req.Namespace)
	return err
}
