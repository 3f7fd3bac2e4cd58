package allocate

import (
	"context"
	"errors"

	"github.com/gpuhotplug/gpuhotplug/internal/quota"
)

// Quota caps a namespace across all nodes. See [quota.Controller].
type Quota interface {
	Acquire(context.Context, quota.Request) error
	Release(id string)
	DryRun(ctx context.Context, namespace string, count int) error
}

// acquireQuota makes the request's GPUs count against its namespace's quota, until the request leaves the queue.
func (t *Ticket) acquireQuota(ctx context.Context, polling bool) error {
	req := t.request
	return t.allocator.deps.Quota.Acquire(ctx, quota.Request{
		ID: req.ID, Target: req.Target, Pod: req.Pod, Count: t.entry.Count, Resource: t.entry.Resource, Source: req.Terms.Source(),
		Message: t.publicReason, Polling: polling,
	})
}

func isOverQuota(err error) bool {
	_, exceeded := errors.AsType[*quota.Exceeded](err)
	return exceeded
}

// publicReason says what a request waits for, in words that name no other pod and that seldom change.
func publicReason(cause error) string {
	refused, ours := errors.AsType[*refusal](cause)
	_, isStalled := errors.AsType[stalledError](cause)
	switch {
	case isShortage(cause):
		return "too few of the node's GPUs are free"
	case ours:
		return refused.reason
	case isStalled:
		return "the container is not running"
	case errors.Is(cause, errCordoned):
		return errCordoned.Error()
	case isSchedulerRefusal(cause):
		return "the scheduler has no room on the node for the reservation"
	}
	return "the node cannot attach GPUs at the moment"
}
