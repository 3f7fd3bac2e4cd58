package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
)

const (
	targetUsage = "`name` of the container (default: the pod's only container, or its default container)"
	dryRunNote  = "Dry run: the checks passed, and nothing was changed."
)

const attachHelp = `

A process that has already initialised CUDA must be restarted to see a new GPU.

Without -c, the GPUs go to the pod's only container, or to the container that the pod's annotation
kubectl.kubernetes.io/default-container names.

--gpu accepts only whole GPUs, and an index is the number that nvidia-smi shows. With DRA, a claim asks for that very GPU.
The device plugin chooses GPUs itself, so there --gpu reserves free GPUs until it has the requested one, and then releases the others.
The plugin picks well-connected GPUs for a --gang, unless --gpu is given or a GPU of the node does not respond.

A dry run checks the pod, the container, the driver, the kubelet's allocations, and that the API server would admit a slave pod.
It cannot predict what the scheduler will do, or detect a conflicting file in the container's /dev.`

func (a *app) attachCommand() *cobra.Command {
	var (
		req   api.AttachRequest
		count int
	)
	cmd := &cobra.Command{
		Use:   "attach POD",
		Short: "Give a running container more GPUs",
		Long:  "Give a running container more of this node's GPUs. It gets all of the requested GPUs or none.\n\n" + podHelp + attachHelp,
		Example: `  gpuhotplugctl attach notebook
  gpuhotplugctl attach ml/trainer -c main --count 2 --gang
  gpuhotplugctl attach notebook --gpu 3 --dry-run
  gpuhotplugctl attach notebook --wait 10m --ttl 2h --idle 15m`,
		Args: console.AtMost(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) == 0 {
				return errors.New("name the pod to attach to")
			}
			if req.Namespace, req.Pod, err = a.podArg(cmd.Context(), args[0], req.Namespace); err != nil {
				return err
			}
			if req.GPUs, err = splitGPUs(req.GPUs); err != nil {
				return err
			}
			switch {
			case req.GPUs != nil && cmd.Flags().Changed("count"):
				return errors.New("--gpu names the GPUs, so it takes no --count: leave out one or the other")
			case count < 1:
				return fmt.Errorf("--count is %d: ask for 1 GPU or more", count)
			case req.GPUs == nil:
				req.Count = &count
			}
			req.TTL, req.Idle = console.OptionalDuration(cmd, "ttl"), console.OptionalDuration(cmd, "idle")
			result, err := a.client().Attach(cmd.Context(), req)
			if err != nil {
				return err
			}
			a.printChange(result)
			if req.DryRun {
				a.Notef(dryRunNote)
				return nil
			}
			a.Notef("note: a process that has already initialised CUDA must be restarted to see a new GPU")
			return nil
		},
	}
	flags := cmd.Flags()
	addPodFlags(cmd, &req.Namespace, &req.Container, targetUsage)
	flags.IntVar(&count, "count", 1, "how many GPUs to add")
	flags.StringArrayVar(&req.GPUs, "gpu", nil, "attach this `GPU`: a UUID, a UUID prefix, an index or a PCI bus ID; repeat the flag, or separate values with commas")
	addReservationFlags(cmd, &req.Resource, &req.DeviceClass, &req.Gang, &req.DryRun)
	addLeaseFlags(cmd, &req.Wait, &req.IdlePolicy)
	addRequestID(cmd, &req.RequestID)
	return cmd
}
