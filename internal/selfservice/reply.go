package selfservice

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// This file answers a client, such as `kubectl gpu`, that has set a reply ID.

// withRequestInfo marks an Event as being about a job. For a client that waits, it adds the reply, with the pod's current GPUs.
func (w *worker) withRequestInfo(ctx context.Context, j job, e target.Event, reply annotation.Reply) target.Event {
	e.Target, e.Request.ID, e.Request.ReplyID = j.Target, j.ID, j.replyID
	if j.replyID == "" {
		return e
	}
	attachments, err := w.attachments(ctx)
	if err != nil {
		return e // an empty list would say that the pod has no GPUs
	}
	reply.Attachments, reply.Result.Attachments = target.WithoutSlavePods(attachments), target.WithoutSlavePods(reply.Result.Attachments)
	text, _ := json.Marshal(reply) // a Reply has no field that can fail to encode
	e.Request.Reply = string(text)
	return e
}

func (w *worker) replyServed(ctx context.Context, j job, result api.Result) {
	// The manager serves each request once, and reports no error when it is repeated, as it is after a restart.
	attachments, err := w.attachments(ctx)
	if has := (annotation.Reply{Attachments: attachments}).Count(j.Target.Container); err == nil && len(result.Attachments) == 0 && has < j.Count.Value {
		w.reportFinalFailure(ctx, j, &api.Error{Kind: api.ErrNotFound, Message: fmt.Sprintf(
			"this request has ended before, and the container has %d of its %d GPUs: change %s to ask again", has, j.Count.Value, annotation.RequestID)})
		return
	}
	if !j.WantsGPUs() && len(result.Attachments) == 0 {
		w.replyStatus(ctx, j, false)
		return
	}
	w.reply(ctx, j, annotation.ReasonServed, annotation.Reply{Result: result})
}

func (w *worker) replyStatus(ctx context.Context, j job, pending bool) {
	w.reply(ctx, j, annotation.ReasonStatus, annotation.Reply{Pending: pending})
}

func (w *worker) reply(ctx context.Context, j job, reason string, reply annotation.Reply) {
	attachments, _ := w.attachments(ctx) // after an error, withRequestInfo leaves the reply out
	attachments = slices.DeleteFunc(attachments, func(a api.Attachment) bool { return annotation.IsLeaving(a.State) })
	message := fmt.Sprintf("hot-plugged GPUs in the pod: %d", len(attachments))
	if progress := w.progress.current(); reply.Pending && progress.Message != "" {
		message = progress.Message
	}
	e := target.Event{Reason: reason, Message: message, Request: target.RequestInfo{Final: true}}
	w.replies.reset() // a client may use an ID again
	w.replies.recordOnce(j.replyID, w.withRequestInfo(ctx, j, e, reply))
}
