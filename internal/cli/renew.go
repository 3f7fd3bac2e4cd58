package cli

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
)

func (a *app) renewCommand() *cobra.Command {
	var req api.RenewRequest
	cmd := &cobra.Command{
		Use:     "renew POD --ttl D",
		Short:   "Extend a pod's leases",
		Long:    "Set a pod's leases to end D from now. A GPU that was attached without --ttl does not get a lease.\n\n" + podHelp,
		Example: "  gpuhotplugctl renew notebook --ttl 2h",
		Args:    console.AtMost(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) == 0 || !cmd.Flags().Changed("ttl") {
				return errors.New("name the pod, and give the new length of its leases with --ttl")
			}
			if req.Namespace, req.Pod, err = a.podArg(cmd.Context(), args[0], req.Namespace); err != nil {
				return err
			}
			result, err := a.client().Renew(cmd.Context(), req)
			if err == nil {
				a.printChange(result)
			}
			return err
		},
	}
	addPodFlags(cmd, &req.Namespace, &req.Container, "renew only the leases of the container with this `name`")
	cmd.Flags().DurationVar((*time.Duration)(&req.TTL), "ttl", 0, "new length of the leases, counted from now")
	addRequestID(cmd, &req.RequestID)
	return cmd
}
