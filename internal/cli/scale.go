package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
)

func (a *app) scaleCommand() *cobra.Command {
	req := api.ScaleRequest{Count: new(0)}
	cmd := &cobra.Command{
		Use:   "scale POD --count N",
		Short: "Attach or detach until a container has N hot-plugged GPUs",
		Long: "Attach or detach until a container has N hot-plugged GPUs. When scaling down, GPUs that no process holds are\n" +
			"detached first. If a held GPU would have to be detached without --force, nothing changes.\n" +
			"--ttl and --idle apply only to the GPUs that are added.\n\n" + podHelp,
		Example: `  gpuhotplugctl scale notebook --count 2 --wait 10m
  gpuhotplugctl scale notebook --count 0 --force`,
		Args: console.AtMost(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) == 0 || !cmd.Flags().Changed("count") {
				return errors.New("name the pod, and give the number of GPUs with --count")
			}
			if req.Namespace, req.Pod, err = a.podArg(cmd.Context(), args[0], req.Namespace); err != nil {
				return err
			}
			req.TTL, req.Idle, req.Grace = console.OptionalDuration(cmd, "ttl"), console.OptionalDuration(cmd, "idle"), console.OptionalDuration(cmd, "grace")
			result, err := a.client().Scale(cmd.Context(), req)
			if err != nil {
				return err
			}
			if a.printChange(result); len(result.Attachments) == 0 {
				a.Notef("Nothing to change: the container has %d.", *req.Count)
			} else if req.DryRun {
				a.Notef(dryRunNote)
			}
			return nil
		},
	}
	addPodFlags(cmd, &req.Namespace, &req.Container, targetUsage)
	cmd.Flags().IntVar(req.Count, "count", 0, "how many hot-plugged GPUs the container should have; with --resource, only that resource is counted")
	addReservationFlags(cmd, &req.Resource, &req.DeviceClass, &req.Gang, &req.DryRun)
	addLeaseFlags(cmd, &req.Wait, &req.IdlePolicy)
	addForceFlags(cmd, &req.Force)
	addRequestID(cmd, &req.RequestID)
	return cmd
}
