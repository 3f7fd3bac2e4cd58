package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
)

const detachHelp = `

A shared GPU leaves with all of its replicas under --gpu; --id takes one of them.

Without --force, a GPU that is held stays attached. The command exits 5 and lists each process: its PID on the host
and in the container, its command, and whether it computes on the GPU or only has it open.`

func (a *app) detachCommand() *cobra.Command {
	var req api.DetachRequest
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
			req.Grace = givenDuration(cmd, "grace")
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
	addPod(cmd, &req.Namespace, &req.Container, "only from the container of this `name`")
	addOnlyGPUs(cmd, &req.GPUs)
	flags.StringArrayVar(&req.IDs, "id", nil, "only the attachment with this `ID`, as list -o json shows it; repeat it for more")
	flags.BoolVar(&req.All, "all", false, "empty the node")
	addForce(cmd, &req.Force)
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
