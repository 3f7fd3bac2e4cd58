package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
)

// pingTimeout is how long the daemon may take to answer list, which has no dependencies, before it counts as hung.
const pingTimeout = 5 * time.Second

func (a *app) doctorCommand() *cobra.Command {
	var req api.DoctorRequest
	cmd := &cobra.Command{
		Use:   "doctor [POD]",
		Short: "Find out why GPUs cannot be attached or do not work",
		Long: "Check everything that an attach depends on, and suggest a fix for each failure. Also list the containers\n" +
			"that can open a GPU which the scheduler did not give them. With POD, also check whether that pod can be given\n" +
			"a GPU, and whether it can open the GPUs that it has.\n\n" +
			"doctor changes nothing. If the daemon does not respond, doctor runs the checks with `gpuhotplugd --doctor` instead.\n" +
			"The exit status is 1 when a check fails, and 0 when there are only warnings.\n\n" + podHelp,
		Example: "  gpuhotplugctl doctor\n  gpuhotplugctl doctor ml/notebook",
		Args:    console.AtMost(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) > 0 {
				if req.Namespace, req.Pod, err = a.podArg(cmd.Context(), args[0], req.Namespace); err != nil {
					return err
				}
			} else if req.Namespace != "" {
				return errors.New("-n is the namespace of a pod: name the pod, or leave out -n")
			}
			result, err := a.runChecks(cmd.Context(), req)
			if err != nil {
				return err
			}
			a.printChecks(result)
			if slices.ContainsFunc(result.Checks, func(c api.Check) bool { return c.Status == api.CheckFail }) {
				a.Exit = render.ExitStatus(api.ErrInternal)
			}
			return nil
		},
	}
	cmd.Flags().StringVarP(&req.Namespace, "namespace", "n", "", "the pod's `namespace` (default \"default\")")
	return cmd
}

func (a *app) runChecks(ctx context.Context, req api.DoctorRequest) (api.DoctorResult, error) {
	result, err := a.askDoctor(ctx, req)
	if !errors.Is(err, api.ErrUnavailable) || ctx.Err() != nil {
		return result, err
	}
	down := api.Check{
		Name: "daemon", Status: api.CheckFail, Message: "gpuhotplugd does not answer at " + a.socket,
		Remedy: "run " + advice.Restart() + "; " + advice.Logs() + " says why it stopped",
	}
	if errors.Is(err, context.DeadlineExceeded) {
		down.Message = "gpuhotplugd hangs: it accepts connections at " + a.socket + ", and does not answer"
	}
	checks, err := checkWithoutDaemon(ctx, req)
	return api.DoctorResult{Checks: append([]api.Check{down}, checks...)}, err
}

func (a *app) askDoctor(ctx context.Context, req api.DoctorRequest) (api.DoctorResult, error) {
	ping, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	if _, err := a.client().List(ping, api.ListRequest(req)); err != nil {
		return api.DoctorResult{}, err
	}
	ctx, cancel = context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	return a.client().Doctor(ctx, req)
}

// printChecks prints each remedy under its finding. Consecutive findings with the same remedy share one line.
func (a *app) printChecks(result api.DoctorResult) {
	rows := table{{"STATUS", "CHECK", "MESSAGE"}}
	counts := map[api.CheckStatus]int{}
	for i, c := range result.Checks {
		counts[c.Status]++
		rows = append(rows, []string{string(c.Status), c.Name, c.Message})
		if c.Remedy != "" && (i+1 == len(result.Checks) || result.Checks[i+1].Remedy != c.Remedy) {
			rows = append(rows, []string{" ", " ", "-> " + c.Remedy})
		}
	}
	a.Print(result, rows, table{{fmt.Sprintf("%d ok, %d warn, %d fail", counts[api.CheckOK], counts[api.CheckWarn], counts[api.CheckFail])}})
}
