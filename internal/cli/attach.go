package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
)

const (
	targetUsage = "`name` of the container (default: the only one, or the pod's default)"
	dryRunNote  = "Dry run: the checks passed, and nothing was changed."
)

const attachHelp = `

A process that has already initialised CUDA must be restarted to see a new GPU.

Without -c, the container is the only one, else the one in the pod's annotation kubectl.kubernetes.io/default-container.

The device plugin picks the GPU. So --gpu reserves free GPUs until the wanted one is dealt, and releases the others
at once. It takes whole GPUs only, and an index is the one that nvidia-smi shows. With --gpu, or beside a GPU that
does not answer, the GPUs of a --gang are reserved singly.

A dry run checks the pod, the container, the driver, the kubelet's books and that the API server would admit a slave pod.
It cannot foresee the scheduler, or a file that is in the way in the container's /dev.`

func (a *app) attachCommand() *cobra.Command {
	var (
		req   api.AttachRequest
		count int
	)
	cmd := &cobra.Command{
		Use:   "attach POD",
		Short: "Give a running container more GPUs",
		Long:  "Give a running container more of this node's GPUs: all that are asked for, or none.\n\n" + podHelp + attachHelp,
		Example: `  gpuhotplugctl attach notebook
  gpuhotplugctl attach ml/trainer -c main --count 2 --gang
  gpuhotplugctl attach notebook --gpu 3 --dry-run
  gpuhotplugctl attach notebook --wait 10m --ttl 2h --idle 15m`,
		Args: atMost(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) == 0 {
				return errors.New("name the pod to attach to")
			}
			if req.Namespace, req.Pod, err = splitPod(args[0], req.Namespace); err != nil {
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
			req.TTL, req.Idle = givenDuration(cmd, "ttl"), givenDuration(cmd, "idle")
			result, err := a.client().Attach(cmd.Context(), req)
			if err != nil {
				return err
			}
			a.printChange(result)
			if req.DryRun {
				a.notef(dryRunNote)
				return nil
			}
			a.notef("note: a process that has already initialised CUDA must be restarted to see a new GPU")
			return nil
		},
	}
	flags := cmd.Flags()
	addPod(cmd, &req.Namespace, &req.Container, targetUsage)
	flags.IntVar(&count, "count", 1, "how many GPUs to add")
	flags.StringArrayVar(&req.GPUs, "gpu", nil, "this very `GPU`: a UUID, a UUID prefix, an index or a PCI bus ID; repeat it, or separate with commas")
	addChoice(cmd, &req.Resource, &req.Gang, &req.DryRun)
	addLoan(cmd, &req.Wait, &req.IdlePolicy)
	addRequestID(cmd, &req.RequestID)
	return cmd
}
