package allocate

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

// This file makes waiting requests compete with pending pods, by keeping placeholders for them. See [reserve.Placeholders].

const (
	// returnTime is how long a request lets other containers return unused GPUs before it preempts a pod.
	returnTime = time.Second
	// pendingCordonPoll is the time between checks for a cordon while all placeholders are pending.
	pendingCordonPoll = 15 * time.Second
)

// wantedPlaceholders returns a spec for each GPU that the scheduler should give to the queue next.
// A placeholder takes any GPU, so a request that names its GPUs gets none. Nor does a request for several GPUs
// that has yielded, since it would keep GPUs idle while it collects them.
func wantedPlaceholders(queue []entry, now ledger.Uptime) (specs []reserve.Spec) {
	counts, grace := map[string]int{}, time.Duration(0)
	for _, e := range queue {
		if e.state != waiting || !e.wantsPlaceholders || len(e.named) > 0 || e.yielded(now) && e.Count > 1 || counts[e.Resource]+e.Count > e.capacity {
			continue
		}
		counts[e.Resource] += e.Count
		grace = max(grace, e.spec.Grace) // the scheduler may bind this placeholder first, and an earlier request then takes it
		specs = append(specs, slices.Repeat([]reserve.Spec{{Resource: e.Resource, DeviceClass: e.spec.DeviceClass, Grace: grace, Priority: e.spec.Priority}}, e.Count)...)
	}
	return specs
}

// leavePlaceholders reports whether the placeholders must stay as they are for a moment.
func leavePlaceholders(queue []entry, attachments ledger.Attachments, now ledger.Uptime) bool {
	// A request that is reserving, or whose caller has not reconnected yet, may be about to take one.
	if slices.ContainsFunc(queue, func(e entry) bool {
		return e.state == reserving || e.state == waiting && e.reason == "" && !e.yielded(now)
	}) {
		return true
	}
	// An unused on-demand GPU is returned as soon as a request waits, and then no pod needs to be preempted.
	first := slices.IndexFunc(queue, func(e entry) bool { return e.wantsPlaceholders && e.spec.Priority.Preempts })
	return first >= 0 && now < queue[first].Since+ledger.Uptime(returnTime) && attachments.Any(func(a ledger.Attachment) bool {
		return a.IsFromPod() && !a.Terms.Kept || a.Phase == ledger.Revoking || a.Phase == ledger.Releasing
	})
}

// KeepForQueue turns released slave pods into placeholders if waiting requests can use them, and returns those.
func (a *Allocator) KeepForQueue(ctx context.Context, slaves []string) []string {
	return a.deps.Placeholders.Keep(ctx, slaves, wantedPlaceholders(a.queue.list(), a.deps.Uptime()))
}

// allocationsWithoutPlaceholders leaves out the placeholders, whose GPUs are free for the queue.
// A slave pod that has just become a placeholder stays allocated until its previous attachment has left the ledger.
func (a *Allocator) allocationsWithoutPlaceholders(ctx context.Context) (reserve.Allocations, error) {
	before := a.deps.Placeholders.Names() // a placeholder can be created or deleted during the call to the kubelet
	allocations, err := a.deps.Pool.Allocations(ctx)
	placeholders, attached := slices.Concat(before, a.deps.Placeholders.Names()), a.deps.Ledger.View().Attachments.SlavePods()
	return without(allocations, func(b reserve.Allocation) bool {
		return slices.Contains(placeholders, b.Slave()) && !slices.Contains(attached, b.Slave())
	}), err
}

// runPlaceholders keeps the placeholders in step with the queue until ctx ends.
func (a *Allocator) runPlaceholders(ctx context.Context) {
	var cordoned bool
	var cordonChecked time.Time
	for ctx.Err() == nil {
		queueChanged, slavesChanged := a.queue.changed.Next(), a.deps.Pool.Changed()
		// A drain does not evict pending pods, so a placeholder could still take a GPU or preempt a pod on a cordoned node.
		switch list := a.deps.Placeholders.List(); {
		case len(list) == 0:
			cordoned, cordonChecked = false, time.Now()
		case list[0].Admitted && time.Since(cordonChecked) >= CordonPoll, time.Since(cordonChecked) >= pendingCordonPoll:
			cordoned, cordonChecked = errors.Is(a.checkCordon(ctx), errCordoned), time.Now()
		}
		var poll <-chan time.Time
		if err := a.SyncPlaceholders(ctx, cordoned); err != nil {
			a.deps.Log.Debug("the placeholders do not match the queue yet", "error", err) // the requests' own attempts report the cause
			poll = time.After(RetryLimit)
		} else if len(a.queue.list()) > 0 { // a request yields without a change of the queue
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
	_ = a.deps.Placeholders.Sync(cleanup, func() ([]reserve.Spec, bool) { return nil, true }) // the next start deletes what is left
}

// SyncPlaceholders creates and deletes placeholders once.
func (a *Allocator) SyncPlaceholders(ctx context.Context, cordoned bool) error {
	wanted := func() ([]reserve.Spec, bool) {
		queue, now := a.queue.list(), a.deps.Uptime()
		if cordoned {
			return nil, true
		}
		return wantedPlaceholders(queue, now), !leavePlaceholders(queue, a.deps.Ledger.View().Attachments, now)
	}
	if specs, _ := wanted(); len(specs) == 0 && len(a.deps.Placeholders.List()) == 0 {
		return nil
	}
	return a.deps.Placeholders.Sync(ctx, wanted)
}

// wantsPlaceholders reports whether a request that waits for this cause should have placeholders.
func (t *Ticket) wantsPlaceholders(ctx context.Context, cause error) bool {
	switch {
	case errors.Is(cause, api.ErrUnavailable) && !errors.Is(cause, t.failure): // one failed poll must not give its GPUs away
		return t.entry.wantsPlaceholders
	case !isShortage(cause):
		return false
	case t.entry.Count == 1 || !t.entry.spec.Priority.Preempts:
		return true
	}
	// The scheduler preempts for each placeholder separately, which is wasted unless the request can get all of its GPUs.
	// Waiting without placeholders loses nothing: a lower-priority pod that takes a GPU meanwhile can be preempted later.
	polled := t.allocator.poll(ctx)
	if polled.err != nil {
		return t.entry.wantsPlaceholders
	}
	_, possible := t.planPreemption(ctx, polled.node)
	return possible
}
