package cli

import (
	"cmp"
	"errors"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
)

func (a *app) moveCommand() *cobra.Command {
	var (
		req       api.MoveRequest
		namespace string
	)
	cmd := &cobra.Command{
		Use:   "move POD POD",
		Short: "Move hot-plugged GPUs from the first pod to the second",
		Long: "Move hot-plugged GPUs from the first pod to the second, without returning them to the scheduler.\n" +
			"Without --gpu, all of the first pod's hot-plugged GPUs are moved. Each GPU keeps its lease and its idle limit.\n\n" + podHelp,
		Example: `  gpuhotplugctl move ml/alice ml/bob
  gpuhotplugctl move notebook trainer -c main --gpu 0 --force`,
		Args: console.AtMost(2),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) < 2 {
				return errors.New("name the pod that has the GPUs, and the pod to move them to")
			}
			for i, ref := range []*api.ContainerRef{&req.From, &req.To} {
				pod, err := parsePod(cmd.Context(), a.client(), args[i])
				if err != nil {
					return err
				}
				ref.Namespace, ref.Pod = cmp.Or(pod.namespace, namespace), pod.name // The pods may be in different namespaces.
			}
			if req.GPUs, err = splitGPUs(req.GPUs); err != nil {
				return err
			}
			req.Grace = console.OptionalDuration(cmd, "grace")
			result, err := a.client().Move(cmd.Context(), req)
			if err == nil {
				a.printChange(result)
			}
			return err
		},
	}
	addPodFlags(cmd, &namespace, &req.To.Container, "`name` of the second pod's container (default: its only container, or its default container)")
	cmd.Flags().StringVar(&req.From.Container, "from-container", "", "move only from the first pod's container with this `name`")
	addGPUFilter(cmd, &req.GPUs)
	addForceFlags(cmd, &req.Force)
	addRequestID(cmd, &req.RequestID)
	return cmd
}
