package kubectlgpu

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
)

const attachHelp = `Give a running container more GPUs of its node, and return once it can use them. It gets all of them or none.
The GPUs that it already has keep their leases. A request that fails, or that you interrupt, is withdrawn.

` + podHelp + ` Without -c, the GPUs go to the container that already has some from this command,
or else to the pod's only or default container.`

func (a *app) attachCommand() *cobra.Command {
	var (
		container, idlePolicy string
		count                 int
		replyTimeout          time.Duration
	)
	cmd := &cobra.Command{
		Use:   "attach POD",
		Short: "Give a running pod more GPUs",
		Long:  attachHelp,
		Example: `  kubectl gpu attach notebook
  kubectl gpu attach -n ml pod/trainer -c main --count 2 --wait 10m --ttl 1d`,
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := cmd.Context()
			terms, err := request{annotation.Wait: "0s"}.withDurations(cmd, annotation.Wait, annotation.TTL, annotation.Idle)
			switch policy := api.IdlePolicy(idlePolicy); {
			case err != nil:
				return err
			case count < 1 || count > math.MaxInt16:
				return fmt.Errorf("--count is %d: ask for 1 GPU or more, and at most what a node has", count)
			case policy != "" && policy != api.IdleUnheld && policy != api.IdleCompute:
				return fmt.Errorf("unknown idle policy %q: use %s or %s", policy, api.IdleUnheld, api.IdleCompute)
			}
			c, pod, err := a.findPod(ctx, args, container)
			if err != nil {
				return err
			}
			if err := checkCanAsk(pod); err != nil {
				return err
			}
			if container = chooseContainer(pod, container); container == "" {
				return api.Errorf(api.ErrInvalid, "pod %s has several containers (%s): choose one with -c", pod.Name, strings.Join(containersOf(pod), ", "))
			}
			x, err := a.begin(ctx, c, pod, replyTimeout)
			if err != nil {
				return err
			}
			result, leave, err := x.attach(ctx, count, terms.with(annotation.Container, container).with(annotation.IdlePolicy, idlePolicy))
			if err := a.conclude(ctx, x, result, leave, err); err != nil {
				return err
			}
			if len(result.Attachments) == 0 {
				a.Notef("Nothing was attached, because the container got enough GPUs in another way meanwhile.")
			} else {
				a.Notef("note: a process that has already initialised CUDA must be restarted to see a new GPU")
			}
			return nil
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&container, "container", "c", "", "`name` of the container")
	flags.IntVar(&count, "count", 1, "how many GPUs to add")
	flags.Duration("wait", 0, "wait for up to this long for free GPUs, or for room in the namespace's quota")
	flags.Duration("ttl", 0, "take the GPUs back after this long, and kill the processes that hold them (default: the node's setting)")
	flags.Duration("idle", 0, "take a GPU back once it has been idle for this long (default: the node's setting)")
	flags.StringVar(&idlePolicy, "idle-policy", "", "`policy` that defines idle: unheld or compute (default: the node's setting)")
	addReplyTimeout(cmd, &replyTimeout)
	return cmd
}

// attach adds GPUs on the given terms. It also returns the request to leave on the pod.
func (x *exchange) attach(ctx context.Context, count int, terms request) (_ api.Result, leave request, err error) {
	before, err := x.firstStatus(ctx)
	if err != nil {
		return api.Result{}, x.request, err
	}
	container := terms[annotation.Container]
	if err := x.checkCanAdd(before, container); err != nil {
		return api.Result{}, x.request, err
	}
	// The annotation is a total. A new request ID would also renew the GPUs that the pod has, so it is used only if there are none.
	total, id := before.Count(container)+count, newID()
	if len(before.annotated()) > 0 {
		if err := x.lowerToAttached(ctx, before, container, total); err != nil {
			return api.Result{}, x.request.with(annotation.Wait, ""), err
		}
		id = x.request[annotation.RequestID]
	}
	original := x.request
	outcome, err := x.submit(ctx, terms.with(annotation.GPUs, strconv.Itoa(total)).with(annotation.RequestID, id))
	refusedAnAddition := outcome.reason == annotation.ReasonRefused && len(before.annotated()) > 0
	neverWritten := maps.Equal(x.request, original) && x.unconfirmed == nil
	switch {
	case err == nil:
		return outcome.Result, x.request.with(annotation.Wait, ""), nil
	case refusedAnAddition, neverWritten:
		return api.Result{}, original.with(annotation.Wait, ""), err // the node has not seen a new request
	case errors.Is(err, errInterrupted):
		err = api.Errorf(api.ErrUnavailable, "the request was withdrawn")
	case errors.Is(err, api.ErrInsufficient) && terms[annotation.Wait] == "0s" && !strings.Contains(err.Error(), "--wait"):
		err = fmt.Errorf("%w; --wait queues for GPUs that are in use", err)
	}
	if !outcome.Final && len(before.annotated()) > 0 { // a lease may have ended during the wait
		outcome, _ = x.status(context.WithoutCancel(ctx))
	}
	switch {
	case outcome.reason == "" && len(before.annotated()) > 0: // the count may be too high by now, and must not queue for the difference
		return api.Result{}, withCurrentCount(original, before).with(annotation.Wait, "0s"), err
	case outcome.reason == "", len(outcome.annotated()) > len(before.annotated()): // GPUs that arrived too late go back
		outcome = before
	}
	return api.Result{}, withCurrentCount(original, outcome), err
}

func (x *exchange) checkCanAdd(status reply, container string) error {
	for _, a := range status.annotated() {
		if a.Container != container {
			return api.Errorf(api.ErrInvalid, "container %s has the pod's GPUs, and only one container of a pod can ask for some: use -c %s, or first run `%s`",
				a.Container, a.Container, command("detach", x.pod))
		}
	}
	if x.isWaiting(status) {
		return api.Errorf(api.ErrBusy, "the pod already has a request for GPUs (%s): let it finish, interrupt the command that made it, or run `%s`",
			status.message, command("detach", x.pod))
	}
	return nil
}

// isWaiting reports whether the node is serving a request for more GPUs than the pod has got so far.
func (x *exchange) isWaiting(status reply) bool {
	asked, _ := annotation.Parse(x.pod)
	status.Attachments = slices.DeleteFunc(slices.Clone(status.Attachments), func(a api.Attachment) bool { return a.AttachedAt.IsZero() && a.State != api.StateAttached })
	return status.Pending && asked.Count.Value > status.Count(asked.Target.Container)
}

// lowerToAttached lowers the pod's request to what it has, if it may already have asked for total and has lost some GPUs since.
// The node would not serve the same total again.
func (x *exchange) lowerToAttached(ctx context.Context, status reply, container string, total int) error {
	asked, refusal := annotation.Parse(x.pod)
	r := x.request
	if refusal != "" || status.reason == annotation.ReasonRefused {
		id, _ := annotation.IDs(x.pod)
		r = request{}.with(annotation.RequestID, id)
	} else if asked.Count.Value != total {
		return nil
	}
	_, err := x.submit(ctx, withCurrentCount(r, status).with(annotation.Container, container).with(annotation.Wait, "0s"))
	return err
}

// withCurrentCount returns r with the count that neither asks for GPUs nor returns any. Putting an older count back would ask again for
// GPUs that have been taken back since.
func withCurrentCount(r request, status reply) request {
	r = r.with(annotation.Wait, "")
	annotated := status.annotated()
	if len(annotated) == 0 {
		return r.with(annotation.GPUs, "")
	}
	container := annotated[0].Container
	return r.with(annotation.GPUs, strconv.Itoa(status.Count(container))).with(annotation.Container, container)
}
