package allocate

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

// This file makes waiting requests compete with pending pods, by keeping placeholders for them. See [reserve.Placeholders].

const (
	// preemptionSlack is how long a preemption may take on top of its victims' grace period.
	preemptionSlack = 30 * time.Second
	// maxPreemptionTime is the longest that a request without a wait of its own waits for a preemption.
	maxPreemptionTime = 5 * time.Minute
)

// rank orders the queue. Our own PriorityClass is above all others.
func (e entry) rank() int32 {
	if !e.claim.Priority.OfPod {
		return math.MaxInt32
	}
	return e.claim.Priority.Value
}

// wantedPlaceholders returns a claim for each GPU that the scheduler should give to the queue next.
// A pod cannot ask for a particular GPU, so a request that names its GPUs has none. A request that has yielded must not keep
// GPUs idle while it collects enough of them, so it has one only if one is enough.
func wantedPlaceholders(queue []entry, now ledger.Uptime) (claims []reserve.Claim) {
	counts := map[string]int{}
	for _, e := range queue {
		if e.state != waiting || !e.short || len(e.named) > 0 || e.yielded(now) && e.Count > 1 || counts[e.Resource]+e.Count > e.capacity {
			continue
		}
		counts[e.Resource] += e.Count
		claims = append(claims, slices.Repeat([]reserve.Claim{{Resource: e.Resource, Grace: e.claim.Grace, Priority: e.claim.Priority}}, e.Count)...)
	}
	return claims
}

// KeepForQueue turns released slave pods into placeholders if waiting requests can use them, and returns those.
func (a *Allocator) KeepForQueue(ctx context.Context, slaves []string) []string {
	return a.deps.Placeholders.Keep(ctx, slaves, wantedPlaceholders(a.queue.list(), a.deps.Uptime()))
}

// withoutPlaceholders drops the allocations of placeholders, whose GPUs are free for the queue.
// A slave pod that has only just become one is still its last attachment's.
func (a *Allocator) withoutPlaceholders(allocations reserve.Allocations) reserve.Allocations {
	placeholders, attached := a.deps.Placeholders.List(), a.deps.Ledger.View().Attachments.SlavePods()
	return without(allocations, func(allocation reserve.Allocation) bool {
		return slices.ContainsFunc(placeholders, func(s reserve.Slave) bool {
			return s.Name == allocation.Slave() && s.IsLive() && !slices.Contains(attached, s.Name)
		})
	})
}

// runPlaceholders keeps the placeholders in step with the queue until ctx ends.
func (a *Allocator) runPlaceholders(ctx context.Context) {
	var cordoned bool
	var cordonChecked time.Time
	for backoff := newRetries(); ctx.Err() == nil; {
		queueChanged, slavesChanged := a.queue.changed.Next(), a.deps.Pool.Changed()
		// A drain does not evict a pending pod, which can get a GPU afterwards.
		if holds := slices.ContainsFunc(a.deps.Placeholders.List(), func(s reserve.Slave) bool { return s.Admitted }); !holds {
			cordoned, cordonChecked = false, time.Now()
		} else if time.Since(cordonChecked) >= CordonPoll {
			cordoned, cordonChecked = errors.Is(a.checkCordon(ctx), errCordoned), time.Now()
		}
		if err := a.SyncPlaceholders(ctx, cordoned); err != nil {
			a.deps.Log.Debug("waiting requests have no placeholders yet", "error", err) // their own attempts report the cause
			async.Sleep(ctx, min(wait.Jitter(backoff.Step(), .2), RetryLimit))
			continue
		}
		var poll <-chan time.Time
		if backoff = newRetries(); len(a.queue.list()) > 0 { // a request yields without a change of the queue
			poll = time.After(PollInterval)
		}
		select {
		case <-ctx.Done():
		case <-queueChanged:
		case <-slavesChanged:
		case <-poll:
		}
	}
	// Without a daemon, a placeholder would keep a GPU idle.
	cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTime)
	defer cancel()
	_ = a.deps.Placeholders.Sync(cleanup, func() ([]reserve.Claim, bool) { return nil, true }) // the next start deletes what is left
}

// SyncPlaceholders creates and deletes placeholders once. It leaves them alone while a request may be about to take them:
// one that is reserving, or one whose caller has not reconnected yet.
func (a *Allocator) SyncPlaceholders(ctx context.Context, cordoned bool) error {
	wanted := func() ([]reserve.Claim, bool) {
		queue, now := a.queue.list(), a.deps.Uptime()
		if cordoned {
			return nil, true
		}
		return wantedPlaceholders(queue, now), !slices.ContainsFunc(queue, func(e entry) bool {
			return e.state == reserving || e.state == waiting && e.reason == "" && !e.yielded(now)
		})
	}
	if claims, _ := wanted(); len(claims) == 0 && len(a.deps.Placeholders.List()) == 0 {
		return nil
	}
	return a.deps.Placeholders.Sync(ctx, wanted)
}

// WaitForPreemption is called after the failed attempt of a request that does not wait. If the scheduler can make room for the
// request by preempting pods, it makes the request wait for as long as that takes, and reports true.
func (t *Ticket) WaitForPreemption(ctx context.Context, failure error) bool {
	limit := t.preemptionTime(ctx, failure)
	if limit > 0 {
		t.request.Wait, t.entry.waits, t.entry.deadline = limit, true, t.allocator.deps.Uptime()+ledger.Uptime(limit)
	}
	return limit > 0
}

// preemptionTime returns how long it may take to preempt enough pods for the request, or 0 if there are too few of lower priority.
// A program in a pod that has asked not to wait means it.
func (t *Ticket) preemptionTime(ctx context.Context, failure error) time.Duration {
	a, own := t.allocator, t.request.Pod.Priority
	if !own.Preempts || !isShortage(failure) || len(t.entry.named) > 0 || t.request.Terms.FromPod {
		return 0
	}
	node, err := a.readDevices(ctx)
	if err != nil {
		return 0
	}
	devices := idsOf(node.allocatable, t.entry.Resource)
	found, grace := len(unallocated(devices, node.allocations)), time.Duration(0)
	for _, allocation := range without(node.allocations, func(b reserve.Allocation) bool { return !slices.Contains(devices, b.DeviceID) }) {
		// A pod that cannot be read has no priority, and so is no victim.
		if pod, _, _ := a.deps.Pods.Cluster.Pod(ctx, allocation.Namespace, allocation.Pod); pod.Priority.OfPod && pod.Priority.Value < own.Value {
			found, grace = found+1, max(grace, pod.Grace)
		}
	}
	for _, earlier := range waitingAhead(a.queue.list(), t.entry, found, a.deps.Uptime()) {
		found -= earlier.Count
	}
	if found < t.entry.Count {
		return 0
	}
	return min(grace+preemptionSlack, maxPreemptionTime)
}

// isShortage reports whether our rules have refused a request only because too few GPUs are free.
func isShortage(err error) bool {
	refused, ok := errors.AsType[*refusal](err)
	return ok && refused.state == waiting
}
