package allocate

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const (
	maxWaiters = 128
	// reconnectTime is how long after the daemon's start a place is kept for a caller that the restart disconnected.
	reconnectTime = 5 * time.Second
)

// state is what a request in the queue is doing.
type state int

const (
	// arriving has been neither admitted nor refused yet.
	arriving state = iota
	// waiting needs more free GPUs. Those that become free are held for it.
	waiting
	// stalled waits for something that free GPUs would not change, so later requests may have them.
	stalled
	// overLimit is stalled by its namespace's limit or quota, and keeps its turn among the requests of that namespace.
	overLimit
	// reserving has been admitted, and its slave pods are being created.
	reserving
	// served has its GPUs in the ledger. If the grant fails, it waits again in its old place.
	served
)

// entry is a request in the queue.
type entry struct {
	ledger.QueueEntry
	state state
	// target is zero for a place that is kept for a caller who has not reconnected.
	target target.Target
	// waits says that the request waits for GPUs instead of failing.
	waits bool
	// terms say who asked.
	terms target.Terms
	// spec has the grace period and the priority of the request's pod.
	spec reserve.Spec
	// wantsPlaceholders says that the request lacks nothing but free GPUs. capacity is how many the node has in all.
	wantsPlaceholders bool
	capacity          int
	// lacksClass says that the request is stalled because its DeviceClass selects none of the free GPUs.
	lacksClass bool
	// resolved says that the entry has its resource and its named GPUs, which needs a call to the kubelet.
	resolved bool
	// named are the GPUs that the request asks for. It is empty if any will do.
	named []device.GPU
	// selective says that the request may hold every free device while it reserves.
	selective bool
	// total is the count that a scale or an annotation wants to reach.
	total int
	// namespaceLimit and podLimit are how many GPUs the request's namespace and pod may have, or 0 for any number.
	namespaceLimit, podLimit int
	// deadline is when the request gives up, and blocksUntil when it stops holding up later requests. Either is 0 for never.
	deadline, blocksUntil ledger.Uptime
	// reason is what the request waits for, as status shows it.
	reason string
	cancel context.CancelCauseFunc
}

func (e entry) connected() bool { return e.target.Complete() }

func (e entry) fromTenant() bool { return e.terms.FromTenant() }

func (e entry) yielded(now ledger.Uptime) bool { return e.blocksUntil != 0 && now >= e.blocksUntil }

// compareEntries is the order of the queue: by priority, and then by arrival.
func compareEntries(a, b entry) int {
	return cmp.Or(cmp.Compare(b.rank(), a.rank()), cmp.Compare(a.Since, b.Since))
}

// rank is the request's priority. Our own PriorityClass is above all others.
func (e entry) rank() int32 {
	if !e.spec.Priority.FromTarget {
		return math.MaxInt32
	}
	return e.spec.Priority.Value
}

// queue has the requests in the order of [compareEntries].
type queue struct {
	mu      sync.Mutex
	entries []entry
	// finished counts the reservations that have ended.
	finished atomic.Int64
	// changed is broadcast when an entry leaves, starts to wait or changes its state.
	changed async.Signal
}

func (q *queue) list() []entry {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.Clone(q.entries)
}

// put adds or replaces an entry.
func (q *queue) put(e entry) {
	_ = q.update(func([]entry) (entry, error) { return e, nil }) // only the function can make it fail
}

// update adds or replaces the entry that next returns. No other request changes the queue in between, so next must not block.
func (q *queue) update(next func([]entry) (entry, error)) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	e, err := next(q.entries)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(q.entries, func(old entry) bool { return old.Request == e.Request })
	defer func() { slices.SortStableFunc(q.entries, compareEntries) }()
	if i < 0 {
		q.entries = append(q.entries, e)
		return nil
	}
	// A request that has got its old place back starts in the state waiting, so only its reason shows that it has been refused.
	if old := q.entries[i]; old.state != e.state || old.wantsPlaceholders != e.wantsPlaceholders || old.reason == "" && e.reason != "" {
		q.leaveState(old)
	}
	q.entries[i] = e
	return nil
}

func (q *queue) remove(match func(entry) bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, e := range q.entries {
		if match(e) {
			q.leaveState(e)
		}
	}
	q.entries = slices.DeleteFunc(q.entries, match)
}

func (q *queue) leaveState(e entry) {
	if e.state == reserving {
		q.finished.Add(1)
	}
	q.changed.Broadcast()
}

// Queue returns the requests that wait for GPUs, in their order.
func (a *Allocator) Queue() []api.Waiter {
	list, places, now := []api.Waiter{}, map[string]int{}, a.deps.Uptime()
	for _, e := range a.queue.list() {
		if !e.waits {
			continue
		}
		places[e.Resource]++
		shown := api.Waiter{
			Place: places[e.Resource], Namespace: e.target.Namespace, Pod: e.target.Pod, Container: e.target.Container,
			Resource: e.Resource, Count: e.Count, Source: e.terms.Source(),
			Since: ledger.WallTime(e.Since, now), Blocking: e.state != stalled && e.state != overLimit && !e.yielded(now), Reason: e.reason,
		}
		if e.deadline != 0 {
			shown.Until = ledger.WallTime(e.deadline, now)
		}
		list = append(list, shown)
	}
	return list
}

// QueueChanged returns a channel that is closed when a request next leaves the queue, starts to wait or changes its state.
func (a *Allocator) QueueChanged() <-chan struct{} { return a.queue.changed.Next() }

// IsWanted reports whether another container's request waits for something that the end of the attachment would give it.
func (a *Allocator) IsWanted(attachment ledger.Attachment) bool {
	return slices.ContainsFunc(a.queue.list(), func(e entry) bool { return e.wants(attachment) })
}

// CancelScales ends the waiting scales of a container that want another count, since they would later undo this one.
func (a *Allocator) CancelScales(t target.Target, count int) {
	for _, e := range a.queue.list() {
		if e.target == t && e.waits && !e.fromTenant() && e.total != 0 && e.total != count {
			e.cancel(api.Errorf(api.ErrInsufficient, "the request has left the queue, since a later scale asked for %s: ask again if that was wrong", advice.CountOf(count, "GPU")))
		}
	}
}

// PruneQueue forgets the places of callers who have left and not come back.
func (a *Allocator) PruneQueue() {
	a.queue.remove(func(e entry) bool { return !e.connected() && e.yielded(a.deps.Uptime()) })
	// In this order: a request is in the queue before it is in the ledger.
	stored, entries := a.deps.Ledger.View().Queue, a.queue.list()
	for _, place := range stored {
		if !slices.ContainsFunc(entries, func(e entry) bool { return e.Request == place.Request }) {
			a.forgetPlace(place.Request)
		}
	}
}

func (a *Allocator) forgetPlace(request string) {
	if _, stored := a.deps.Ledger.View().PlaceOf(request); stored {
		a.deps.Ledger.Update(func(s *ledger.State) { s.ForgetPlace(request) })
	}
}
