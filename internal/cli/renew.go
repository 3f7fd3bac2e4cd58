package cli

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
)

func (a *app) renewCommand() *cobra.Command {
	var req api.RenewRequest
	cmd := &cobra.Command{
		Use:     "renew POD --ttl D",
		Short:   "Extend a pod's leases",
		Long:    "Have a pod's leases end D from now. A GPU that was attached without --ttl does not get one.\n\n" + podHelp,
		Example: "  gpuhotplugctl renew notebook --ttl 2h",
		Args:    atMost(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) == 0 || !cmd.Flags().Changed("ttl") {
				return errors.New("name the pod, and with --ttl how long from now its leases are to last")
			}
			if req.Namespace, req.Pod, err = splitPod(args[0], req.Namespace); err != nil {
				return err
			}
			result, err := a.client().Renew(cmd.Context(), req)
			if err == nil {
				a.printChange(result)
			}
			return err
		},
	}
	addPod(cmd, &req.Namespace, &req.Container, "only those of the container of this `name`")
	cmd.Flags().DurationVar((*time.Duration)(&req.TTL), "ttl", 0, "how long from now the leases are to last")
	addRequestID(cmd, &req.RequestID)
	return cmd
}
