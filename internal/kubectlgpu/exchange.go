package kubectlgpu

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const (
	// outcomeTimeout is how long beyond its wait a request that has been acknowledged may take. A preemption may take 5 minutes.
	outcomeTimeout = 6 * time.Minute
	// podPoll is how often a command that waits checks that its pod and its request are still there.
	podPoll = time.Second
	// turnPoll is how often a command checks whether another command for the same pod has ended.
	turnPoll = 100 * time.Millisecond
)

var (
	errSilent      = errors.New("did not answer")
	errInterrupted = api.Errorf(api.ErrUnavailable, "the node had not finished")
)

// exchange is one command's series of requests to a pod's node, and the node's replies.
type exchange struct {
	editor
	events       <-chan corev1.Event
	eventsDenied <-chan error
	stopEvents   context.CancelFunc
	// replyTimeout is how long the node may take to acknowledge a request.
	replyTimeout time.Duration
	progress     func(string)
}

// reply is an Event for our reply ID.
type reply struct {
	annotation.Reply
	target.RequestInfo
	reason, message string
	// afterProgress says that the node had reported progress before.
	afterProgress bool
}

// annotated returns the GPUs that the pod has for its annotations, and is not losing.
func (r reply) annotated() (list []api.Attachment) {
	for _, a := range r.Attachments {
		if a.Source == api.SourceAnnotation && !annotation.IsLeaving(a.State) {
			list = append(list, a)
		}
	}
	return list
}

func addReplyTimeout(cmd *cobra.Command, timeout *time.Duration) {
	cmd.Flags().DurationVar(timeout, "reply-timeout", 5*time.Second, "give up if the pod's node has not acknowledged the request after this long")
}

// begin changes nothing yet. The caller must call [exchange.end].
func (a *app) begin(ctx context.Context, c *cluster, pod *corev1.Pod, replyTimeout time.Duration) (*exchange, error) {
	if replyTimeout <= 0 {
		return nil, fmt.Errorf("--reply-timeout is %v: give more than 0", replyTimeout)
	}
	// Once it is open, the watch outlives an interrupt, because withdrawing a request may need a reply.
	watching, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, stop)()
	events, denied, err := c.watchEvents(watching, pod)
	if err != nil {
		stop()
		return nil, err
	}
	return &exchange{
		editor: editor{cluster: c, pod: pod, request: requestOf(pod)},
		events: events, eventsDenied: denied, stopEvents: stop, replyTimeout: replyTimeout, progress: a.ShowProgress(true),
	}, nil
}

// end leaves the pod with a request, unless someone else has changed it.
func (x *exchange) end(ctx context.Context, leave request) error {
	defer x.stopEvents()
	return x.release(ctx, leave)
}

// firstStatus lets another command for the pod finish first, and then asks for the status.
// It does not wait for a command that is in the queue, or was killed.
func (x *exchange) firstStatus(ctx context.Context) (reply, error) {
	for deadline := time.Now().Add(x.replyTimeout); ; {
		beforeDeadline := time.Now().Before(deadline)
		if beforeDeadline && x.pod.Annotations[annotation.ReplyID] != "" {
			if !async.Sleep(ctx, turnPoll) {
				return reply{}, errInterrupted
			}
			if err := x.refresh(ctx); err != nil {
				return reply{}, err
			}
			continue
		}
		x.request = requestOf(x.pod)
		if err := x.takeOver(ctx); err == nil {
			return x.await(ctx, 0, false)
		} else if !errors.Is(err, errChanged) || !beforeDeadline {
			return reply{}, err
		}
	}
}

// status asks the node what the pod has, without changing the pod's request.
func (x *exchange) status(ctx context.Context) (reply, error) {
	if err := x.write(ctx, x.request); err != nil {
		return reply{}, err
	}
	return x.await(ctx, 0, false)
}

// submit replaces the pod's request and waits for the outcome. If the request has failed, it returns the reply and an error.
func (x *exchange) submit(ctx context.Context, r request) (reply, error) {
	if err := x.write(ctx, r); err != nil {
		return reply{}, err
	}
	parsed, _ := annotation.Parse(x.pod) // the node sends any refusal
	outcome, err := x.await(ctx, parsed.Wait.Value, true)
	switch {
	case err != nil:
	case outcome.Kind != "":
		err = api.Errorf(outcome.Kind, "%s", outcome.message)
	case outcome.afterProgress && outcome.Count(parsed.Target.Container) >= parsed.Count.Value: // served while our reply ID was missing
	case outcome.reason == annotation.ReasonStatus && parsed.WantsGPUs():
		err = cmp.Or(checkCanAsk(x.pod), api.Errorf(api.ErrUnavailable,
			"node %s cannot take the request now: retry, or ask an administrator to run `gpuhotplugctl status` there", x.pod.Spec.NodeName))
	}
	return outcome, err
}

// await returns the first reply to the last write, or else the final one.
func (x *exchange) await(ctx context.Context, wait time.Duration, final bool) (reply, error) {
	timeout, poll := time.After(x.replyTimeout), time.Tick(podPoll)
	seen := map[string]bool{}
	for {
		select {
		case <-ctx.Done():
			return reply{}, errInterrupted
		case <-timeout:
			if len(seen) == 0 {
				return reply{}, x.noReplyError(ctx)
			}
			return reply{}, api.Errorf(api.ErrUnavailable, "node %s has stopped answering: ask an administrator to run `gpuhotplugctl status` there", x.pod.Spec.NodeName)
		case <-poll:
			if err := x.checkStillAsking(ctx, final); err != nil {
				return reply{}, err
			}
		case err := <-x.eventsDenied:
			return reply{}, err
		case e := <-x.events:
			r := reply{RequestInfo: target.RequestInfoFrom(e.Annotations), reason: e.Reason, message: e.Message, afterProgress: len(seen) > 0}
			if r.ReplyID != x.replyID || seen[e.Name] {
				continue
			}
			if r.Final || !final {
				if err := json.Unmarshal([]byte(r.RequestInfo.Reply), &r.Reply); err != nil {
					return reply{}, api.Errorf(api.ErrUnavailable, "node %s could not say which GPUs the pod has (%s): retry", x.pod.Spec.NodeName, e.Message)
				}
				if r.afterProgress && r.reason == annotation.ReasonStatus && r.Pending { // the answer to restoreReplyID
					continue
				}
				return r, nil
			}
			if len(seen) == 0 {
				timeout = time.After(wait + outcomeTimeout)
			}
			seen[e.Name] = true
			x.progress(e.Message)
		}
	}
}

// checkStillAsking fails once no reply can be expected. It ignores an outage of the API server, which the request survives.
func (x *exchange) checkStillAsking(ctx context.Context, final bool) error {
	ctx, cancel := context.WithTimeout(ctx, x.replyTimeout)
	defer cancel()
	if err := x.refresh(ctx); errors.Is(err, api.ErrNotFound) {
		return err
	}
	_, asks := x.request[annotation.GPUs]
	switch pod := kube.Describe(x.pod, ""); {
	case pod.Finished || pod.Terminating && asks:
		return checkCanAsk(x.pod)
	case final && !maps.Equal(requestOf(x.pod).with(annotation.Wait, ""), x.request.with(annotation.Wait, "")):
		return errChanged
	case final && x.pod.Annotations[annotation.ReplyID] == "":
		x.restoreReplyID(ctx)
	}
	return nil
}

func (x *exchange) noReplyError(ctx context.Context) error {
	name := x.pod.Spec.NodeName
	ctx, cancel := context.WithTimeout(ctx, x.replyTimeout)
	defer cancel()
	if node, err := x.cluster.nodeOf(ctx, x.pod); err == nil && !hasSignOfGPUs(node) {
		if devices, err := x.cluster.devices(ctx, name); err == nil && len(devices) == 0 {
			return api.Errorf(api.ErrUnavailable, "node %s %w, and has no GPUs: recreate the pod on a GPU node", name, errSilent)
		}
	}
	return api.Errorf(api.ErrUnavailable, "node %s %w within %v: self-service is off there, or gpuhotplugd does not run there or is older than this plugin; "+
		"check that it is a GPU node, and ask an administrator to run `gpuhotplugctl status` on it", name, errSilent, x.replyTimeout)
}
