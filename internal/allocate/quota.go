package allocate

import (
	"context"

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
