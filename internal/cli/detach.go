package cli

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
)

const detachHelp = `

For a time-sliced GPU, --gpu detaches all of its replicas. Use --id to detach a single replica.

Without --force, a GPU that a process holds stays attached. The command then exits with status 5 and lists each process:
its PID on the host and in the container, its command, and whether it computes on the GPU or only has the GPU open.

A process is listed as unconfirmed if it could not be inspected in time, or if it has only a shared device file open
and the driver cannot say who uses the GPU. Such a process keeps the GPU reserved, but --force never kills it.`

func (a *app) detachCommand() *cobra.Command {
	var req api.DetachRequest
	cmd := &cobra.Command{
		Use:   "detach {POD | --id ID | --all}",
		Short: "Take hot-plugged GPUs back",
		Long:  "Take hot-plugged GPUs back. Without --gpu, all of the pod's hot-plugged GPUs are detached.\n\n" + podHelp + detachHelp,
		Example: `  gpuhotplugctl detach notebook
  gpuhotplugctl detach ml/trainer --gpu 0,3 --force
  gpuhotplugctl detach --all`,
		Args: console.AtMost(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := a.setDetachTarget(cmd.Context(), &req, args); err != nil {
				return err
			}
			req.Grace = console.OptionalDuration(cmd, "grace")
			result, err := a.client().Detach(cmd.Context(), req)
			if err != nil {
				return err
			}
			a.printChange(result)
			if len(result.Attachments) == 0 {
				a.Notef("No hot-plugged GPUs to detach.")
			} else if req.DryRun {
				a.Notef(dryRunNote)
			}
			return nil
		},
	}
	flags := cmd.Flags()
	addPodFlags(cmd, &req.Namespace, &req.Container, "detach only from the container with this `name`")
	addGPUFilter(cmd, &req.GPUs)
	flags.StringArrayVar(&req.IDs, "id", nil, "detach only the attachment with this `ID`, which list -o json shows; repeat the flag for more")
	flags.BoolVar(&req.All, "all", false, "detach all hot-plugged GPUs on the node")
	addForceFlags(cmd, &req.Force)
	addDryRun(cmd, &req.DryRun)
	addRequestID(cmd, &req.RequestID)
	return cmd
}

func (a *app) setDetachTarget(ctx context.Context, req *api.DetachRequest, args []string) (err error) {
	if req.GPUs, err = splitGPUs(req.GPUs); err != nil {
		return err
	}
	switch forPod := len(args) > 0 || req.Namespace != "" || req.Container != "" || req.GPUs != nil; {
	case req.All && (forPod || req.IDs != nil):
		return errors.New("--all applies to the whole node, so it takes no POD, -n, -c, --gpu or --id: leave out one or the other")
	case req.IDs != nil && forPod:
		return errors.New("--id names an attachment by itself, so it takes no POD, -n, -c or --gpu: leave out one or the other")
	case req.All || req.IDs != nil:
		return nil
	case len(args) == 0:
		return errors.New("name the pod to detach from, or detach all of the node's GPUs with --all")
	}
	req.Namespace, req.Pod, err = a.podArg(ctx, args[0], req.Namespace)
	return err
}
