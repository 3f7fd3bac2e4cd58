package selfservice

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// minReportedWait is how long a wait must last to get an Event. An ordinary attach includes several shorter waits.
const minReportedWait = time.Second

// reportSuccess replies to a client that waits. Otherwise it records only warnings, and the reason why a request changed nothing.
// The manager records its own Events for what it attaches, detaches and renews.
func (w *worker) reportSuccess(ctx context.Context, j job, result api.Result) {
	w.progress.reset()
	req, last := j.WithoutWait(), w.served.WithoutWait()
	w.served = req
	report := func(reason, message string) {
		w.report(ctx, job{Request: req}, reason, target.Event{Warning: reason == annotation.ReasonWarning, Reason: reason, Message: message})
	}
	switch {
	case len(result.Warnings) > 0:
		var messages []string
		for _, warning := range result.Warnings {
			messages = append(messages, warning.Message)
		}
		report(annotation.ReasonWarning, strings.Join(messages, "; "))
	case len(result.Attachments) > 0 || !req.WantsGPUs() || req == last || j.replyID != "":
	case req.Count.Value == last.Count.Value && req.ID == last.ID:
		report(annotation.ReasonUnchanged, "changes to the terms or the container take effect once "+annotation.RequestID+" changes")
	case w.hasOnlyOperatorGPUs(ctx):
		report(annotation.ReasonUnchanged, "the container has enough GPUs from an operator, and annotations do not change those")
	}
	if j.replyID != "" {
		w.replyServed(ctx, j, result)
	}
}

func (w *worker) hasOnlyOperatorGPUs(ctx context.Context) bool {
	attachments, _ := w.attachments(ctx) // after an error the list is empty, and no Event is recorded
	return len(attachments) > 0 && !slices.ContainsFunc(attachments, func(a api.Attachment) bool { return a.Source == api.SourceAnnotation })
}

// reportFailure records an Event for the pod's owner, and returns when to try again.
func (w *worker) reportFailure(ctx context.Context, j job, err *api.Error) retryPolicy {
	// Events are deduplicated by kind, because the message may name different processes or addresses each time.
	topic := string(err.Kind)
	report := func(warning bool, reason, message string) {
		w.report(ctx, j, topic, target.Event{Warning: warning, Reason: reason, Message: message, Request: target.RequestInfo{Kind: err.Kind}})
	}
	switch state, _ := w.latest(); {
	case err.Kind == api.ErrNotFound && j.WantsGPUs():
		report(false, annotation.ReasonWaiting, fmt.Sprintf("waiting for container %s to run", j.Target.Container))
		if state.containerID == "" {
			return retryOnStart
		}
		return retrySlow // the pod's status is out of date, as it is after a reboot
	case len(err.Processes) > 0:
		topic = "held"
		report(true, annotation.ReasonWaiting, "waiting to take back a GPU until the processes that hold it have ended: "+nameHolders(err.Processes))
		return retryFast
	case err.Kind == api.ErrBusy || err.Kind == api.ErrUnavailable:
		report(true, annotation.ReasonWaiting, "the request is retried every few seconds; "+err.Message)
		return retryFast
	case (err.Kind == api.ErrInvalid || err.Kind == api.ErrUnsupported) && j.WantsGPUs():
		report(true, annotation.ReasonRefused, err.Message)
		return retryOnStart
	default: // this includes a request for more GPUs than the node has, because its device plugin may start late
		report(true, annotation.ReasonFailed, "the request is retried at intervals of up to 5 minutes; "+err.Message)
		return retrySlow
	}
}

// reportFinalFailure records the outcome of a job that fails at once.
func (w *worker) reportFinalFailure(ctx context.Context, j job, err *api.Error) {
	message := err.Message
	if len(err.Processes) > 0 {
		message = "a GPU is in use by " + nameHolders(err.Processes) + ": stop what holds it"
	}
	w.report(ctx, j, annotation.ReasonFailed, target.Event{
		Warning: true, Reason: annotation.ReasonFailed, Message: message, Request: target.RequestInfo{Kind: err.Kind, Final: true},
	})
}

func (w *worker) report(ctx context.Context, j job, topic string, e target.Event) {
	if state, _ := w.latest(); state.action != actionForget {
		w.progress.recordOnce(topic, w.withRequestInfo(ctx, j, e, annotation.Reply{Pending: !e.Request.Final}))
	}
}

// nameHolders leaves out host PIDs and the advice about command-line flags, which are of no use to a tenant.
func nameHolders(holders []api.Process) string {
	var names []string
	for _, h := range holders {
		if name := fmt.Sprintf("PID %d (%s)", h.ContainerPID, h.Command); !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return strings.Join(names, ", ")
}
