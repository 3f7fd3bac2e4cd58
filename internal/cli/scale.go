package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
)

func (a *app) scaleCommand() *cobra.Command {
	req := api.ScaleRequest{Count: new(0)}
	cmd := &cobra.Command{
		Use:   "scale POD --count N",
		Short: "Attach or detach until a container has N hot-plugged GPUs",
		Long: "Attach or detach until a container has N hot-plugged GPUs. Going down, it takes GPUs that nobody holds first,\n" +
			"and changes nothing if it would need --force. --ttl and --idle concern only the GPUs that it adds.\n\n" + podHelp,
		Example: `  gpuhotplugctl scale notebook --count 2 --wait 10m
  gpuhotplugctl scale notebook --count 0 --force`,
		Args: atMost(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) == 0 || !cmd.Flags().Changed("count") {
				return errors.New("name the pod, and with --count how many GPUs it is to have")
			}
			if req.Namespace, req.Pod, err = splitPod(args[0], req.Namespace); err != nil {
				return err
			}
			req.TTL, req.Idle, req.Grace = givenDuration(cmd, "ttl"), givenDuration(cmd, "idle"), givenDuration(cmd, "grace")
			result, err := a.client().Scale(cmd.Context(), req)
			if err != nil {
				return err
			}
			if a.printChange(result); len(result.Attachments) == 0 {
				a.notef("Nothing to change: the container has %d.", *req.Count)
			} else if req.DryRun {
				a.notef(dryRunNote)
			}
			return nil
		},
	}
	addPod(cmd, &req.Namespace, &req.Container, targetUsage)
	cmd.Flags().IntVar(req.Count, "count", 0, "how many hot-plugged GPUs it is to have; with --resource, of that one")
	addChoice(cmd, &req.Resource, &req.Gang, &req.DryRun)
	addLoan(cmd, &req.Wait, &req.IdlePolicy)
	addForce(cmd, &req.Force)
	addRequestID(cmd, &req.RequestID)
	return cmd
}
