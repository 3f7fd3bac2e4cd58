package cli

import (
	"cmp"
	"errors"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
)

func (a *app) moveCommand() *cobra.Command {
	var (
		req       api.MoveRequest
		namespace string
	)
	cmd := &cobra.Command{
		Use:   "move POD POD",
		Short: "Hand hot-plugged GPUs from the first pod to the second",
		Long: "Hand hot-plugged GPUs from the first pod to the second, without returning them to the scheduler.\n" +
			"Without --gpu, all that were hot-plugged into the first. A lease or an idle time goes with its GPU.\n\n" + podHelp,
		Example: `  gpuhotplugctl move ml/alice ml/bob
  gpuhotplugctl move notebook trainer -c main --gpu 0 --force`,
		Args: atMost(2),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) < 2 {
				return errors.New("name the pod that has the GPUs, and the one that is to get them")
			}
			for i, end := range []*api.ContainerRef{&req.From, &req.To} {
				if end.Namespace, end.Pod, err = splitPod(args[i], ""); err != nil {
					return err
				}
				end.Namespace = cmp.Or(end.Namespace, namespace) // the pods may be in different ones
			}
			if req.GPUs, err = splitGPUs(req.GPUs); err != nil {
				return err
			}
			req.Grace = givenDuration(cmd, "grace")
			result, err := a.client().Move(cmd.Context(), req)
			if err == nil {
				a.printChange(result)
			}
			return err
		},
	}
	addPod(cmd, &namespace, &req.To.Container, "`name` of the second pod's container (default: the only one, or the pod's default)")
	cmd.Flags().StringVar(&req.From.Container, "from-container", "", "only from the first pod's container of this `name`")
	addOnlyGPUs(cmd, &req.GPUs)
	addForce(cmd, &req.Force)
	addRequestID(cmd, &req.RequestID)
	return cmd
}
