package allocate

import (
	"context"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// The scheduler preempts pods for a request's placeholders. This file predicts whether that can get the request all of its GPUs.

// preemptionSlack is how long a preemption may take on top of its victims' grace period.
const preemptionSlack = 30 * time.Second

// WaitForPreemption is called after the failed attempt of a request that does not wait. If the scheduler can make room for the
// request, it makes the request wait for as long as that takes, and returns nil. Otherwise it returns the error for the caller.
func (t *Ticket) WaitForPreemption(ctx context.Context, failure error) error {
	limit := t.preemptionTime(ctx, failure)
	if limit == 0 {
		return failure
	}
	if err := t.acquireQuota(ctx, false); err != nil {
		return err
	}
	t.request.Wait, t.entry.waits, t.entry.deadline = limit, true, t.allocator.deps.Uptime()+ledger.Uptime(limit)
	return nil
}

// preemptionTime returns how long it may take to preempt enough pods for a request that does not wait, or 0 if that cannot help.
// It is 0 for on-demand requests: they wait by default, so one without a wait has explicitly asked to fail at once.
func (t *Ticket) preemptionTime(ctx context.Context, failure error) time.Duration {
	if !t.entry.spec.Priority.Preempts || !isShortage(failure) || len(t.entry.named) > 0 || t.request.Terms.FromPod {
		return 0
	}
	node, err := t.allocator.readDevices(ctx)
	if err != nil {
		return 0
	}
	if grace, possible := t.planPreemption(ctx, node); possible {
		return min(grace+preemptionSlack, reserve.MaxPreemptionTime)
	}
	return 0
}

// planPreemption reports whether the free GPUs and those of pods of lower priority are enough for the request and those before it.
// grace is the longest grace period of these pods. It reads each pod once for as long as the pod has its GPU.
func (t *Ticket) planPreemption(ctx context.Context, node snapshot) (grace time.Duration, possible bool) {
	a, devices := t.allocator, idsOf(node.allocatable, t.entry.Resource)
	found, owners := len(unallocated(devices, node.allocations)), map[reserve.Allocation]target.Pod{}
	for _, allocation := range filter(node.allocations, func(b reserve.Allocation) bool { return slices.Contains(devices, b.DeviceID) }) {
		pod, known := t.owners[allocation]
		if !known {
			var err error
			if pod, _, err = a.deps.Pods.Cluster.Pod(ctx, allocation.Namespace, allocation.Pod); err != nil {
				continue
			}
		}
		if owners[allocation] = pod; pod.Priority.FromTarget && pod.Priority.Value < t.request.Pod.Priority.Value {
			found, grace = found+1, max(grace, pod.Grace)
		}
	}
	t.owners = owners
	for _, earlier := range waitingAhead(a.queue.list(), t.entry, found, a.deps.Uptime()) {
		found -= earlier.Count
	}
	return grace, found >= t.entry.Count
}
