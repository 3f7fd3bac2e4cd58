package kubectlgpu

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
)

const (
	warnWithdrawn   = "request-withdrawn"
	warnIdleChanged = "idle-limit-changed"
)

const renewHelp = `Set the leases of the GPUs that a pod has from attach, or from its annotations, to end D from now.
A lease that has ended cannot be renewed: use attach. If the pod also waits for more GPUs, that request is withdrawn.
All of the GPUs get the idle limit of the latest attach.

` + podHelp

func (a *app) renewCommand() *cobra.Command {
	var (
		container    string
		replyTimeout time.Duration
	)
	cmd := &cobra.Command{
		Use:     "renew POD --ttl D",
		Short:   "Extend a pod's leases",
		Long:    renewHelp,
		Example: "  kubectl gpu renew notebook --ttl 2h",
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := cmd.Context()
			terms, err := request{}.withDurations(cmd, annotation.TTL)
			if err != nil {
				return err
			} else if len(terms) == 0 {
				return errors.New("give the new length of the leases with --ttl")
			}
			c, pod, err := a.findPod(ctx, args, container)
			if err != nil {
				return err
			}
			if err := checkCanAsk(pod); err != nil {
				return err
			}
			x, err := a.begin(ctx, c, pod, replyTimeout)
			if err != nil {
				return err
			}
			result, leave, err := x.renew(ctx, container, terms[annotation.TTL])
			return a.conclude(ctx, x, result, leave, err)
		},
	}
	cmd.Flags().StringVarP(&container, "container", "c", "", "renew only the leases of the container with this `name`")
	cmd.Flags().Duration("ttl", 0, "new length of the leases, counted from now")
	addReplyTimeout(cmd, &replyTimeout)
	return cmd
}

// renew asks for exactly the GPUs that the pod has, under a new request ID. It also returns the request to leave on the pod.
func (x *exchange) renew(ctx context.Context, container, ttl string) (_ api.Result, leave request, err error) {
	before, err := x.firstStatus(ctx)
	if err != nil {
		return api.Result{}, x.request, err
	}
	if annotated := before.annotated(); len(annotated) == 0 || container != "" && annotated[0].Container != container {
		if why := describeOthers(x.pod, before.Attachments); why != "" {
			return api.Result{}, x.request, api.Errorf(api.ErrDenied, "nothing was renewed: %s", why)
		}
		return api.Result{}, x.request, api.Errorf(api.ErrNotFound,
			"there is no lease to renew, because it has ended or never began: get a GPU with `%s`", command("attach", x.pod))
	}
	original, waiting := x.request, x.isWaiting(before)
	if _, asks := original[annotation.GPUs]; !asks { // the node has dropped the request, so a new ID would renew nothing
		return api.Result{}, original, api.Errorf(api.ErrBusy, "the pod's GPUs are being returned, because its annotation %s was removed: set it again to keep them", annotation.GPUs)
	}
	outcome, err := x.submit(ctx, withCurrentCount(original, before).with(annotation.TTL, ttl).with(annotation.RequestID, newID()).with(annotation.Wait, "0s"))
	if outcome.reason == annotation.ReasonRefused {
		return api.Result{}, original, err
	} else if outcome.Kind != "" { // otherwise the pod's next request would renew the leases, on its own terms
		return api.Result{}, withCurrentCount(original, before), err
	}
	if slices.ContainsFunc(outcome.annotated(), func(now api.Attachment) bool {
		return slices.ContainsFunc(before.annotated(), func(a api.Attachment) bool {
			return a.ID == now.ID && (a.Idle != now.Idle || a.IdlePolicy != now.IdlePolicy)
		})
	}) {
		outcome.Result.Warnings = append(outcome.Result.Warnings, api.Warning{
			Code: warnIdleChanged, Message: "all of the renewed GPUs now have the idle limit of the pod's latest attach: see `" + command("list", x.pod) + "`",
		})
	}
	if waiting && err == nil {
		outcome.Result.Warnings = append(outcome.Result.Warnings, api.Warning{
			Code: warnWithdrawn, Message: "the pod's waiting request for more GPUs was withdrawn: attach again if you still need them",
		})
	}
	return outcome.Result, x.request.with(annotation.Wait, ""), err
}
