package allocate

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// MinTimeout is the least time that a request gets to reserve free GPUs, however short its wait is.
const MinTimeout = 2 * time.Second

// Request asks for GPUs for one container.
type Request struct {
	// ID and Digest go into the request's receipt.
	ID, Digest string
	Target     target.Target
	Pod        target.Pod

	// GPUs has the selectors of particular GPUs. If it is nil, Count says how many of any are wanted.
	GPUs  []string
	Count int
	// Missing, if set, replaces Count for a request that wants a container to have Total GPUs.
	// It gets the node's attachments, and must not block.
	Missing  func(ledger.Attachments) int
	Total    int
	Resource string
	// DeviceClass is the class to take the GPUs from. Empty means the default, and a node without DeviceClasses refuses any other value.
	DeviceClass string
	Gang        bool
	Terms       target.Terms

	// Wait is how long after Arrived the request gives up, unless it waits Forever.
	Arrived ledger.Uptime
	Wait    time.Duration
	Forever bool
	// NamespaceLimit, Patience and Current are those of a [target.AnnotationRequest].
	NamespaceLimit int
	Patience       time.Duration
	Current        func() target.AnnotationRequest
	// PodLimit is that of a [target.PodRequest].
	PodLimit int
}

// Waits reports whether the request waits in the queue if it cannot be served at once.
func (r Request) Waits() bool { return r.Wait > 0 || r.Forever }

// Ticket is a request's place in the queue. One goroutine uses it.
type Ticket struct {
	allocator *Allocator
	request   Request
	entry     entry
	// inventory is from the last attempt.
	inventory []device.GPU
	// timeout is when a reservation is cut short. It is zero for a request without a deadline.
	timeout time.Time
	// failure is why the last attempt failed. If the rules allowed that attempt, the next one waits until retryAt.
	failure error
	retryAt time.Time
	retries wait.Backoff
	// noRoom says that the scheduler refused the last attempt. It stays set while a cordon or an outage is the failure.
	noRoom bool
	// publicReason is what the request waits for, as its GPUAttachments show it.
	publicReason string
	// owners has the pods that had the node's GPUs when a preemption was last planned.
	owners map[reserve.Allocation]target.Pod
	// pods identifies the node's running pods at the last poll.
	pods string
	// polled is the snapshot by which the request has just been checked, if any.
	polled *pollResult
}

func (a *Allocator) newTicket(req Request) *Ticket {
	t := &Ticket{allocator: a, request: req, retries: newRetries()}
	t.entry = entry{
		QueueEntry: ledger.QueueEntry{Request: req.ID, Resource: req.Resource, Count: max(req.Count, len(req.GPUs)), Since: req.Arrived},
		target:     req.Target, waits: req.Waits(), terms: req.Terms, total: req.Total, namespaceLimit: req.NamespaceLimit, podLimit: req.PodLimit,
		spec: reserve.Spec{DeviceClass: req.DeviceClass, Grace: req.Pod.Grace, Priority: req.Pod.Priority},
	}
	return t
}

// Enqueue gives a request a place in the queue, or back the one that it had before a restart of the daemon.
// The ticket's methods take the returned context, which also ends at the request's deadline. The caller must call leave.
func (a *Allocator) Enqueue(parent context.Context, req Request) (_ context.Context, _ *Ticket, leave func(outcome error), err error) {
	t := a.newTicket(req)
	if place, stored := a.deps.Ledger.View().PlaceOf(req.ID); stored {
		t.entry.Since, t.entry.Resource, t.entry.state = place.Since, place.Resource, waiting
	}
	if req.Terms.FromTenant() {
		t.entry.blocksUntil = t.entry.Since + ledger.Uptime(req.Patience)
	}
	if req.Wait > 0 {
		t.entry.deadline = t.entry.Since + ledger.Uptime(req.Wait)
		if req.Terms.FromPod { // a program that reconnects sends only the rest of its wait
			t.entry.deadline = req.Arrived + ledger.Uptime(req.Wait)
		}
		t.timeout = time.Now().Add(time.Duration(max(t.entry.deadline, req.Arrived+ledger.Uptime(MinTimeout)) - a.deps.Uptime()))
	}
	ctx, cancel := context.WithCancelCause(parent)
	ctx, stopTimer := t.withTimeout(ctx)
	t.entry.cancel = cancel
	leave = func(outcome error) {
		if t.entry.reason != "" {
			a.deps.Waited(req.Terms.Source(), outcome, time.Duration(a.deps.Uptime()-t.entry.Since))
		}
		stopTimer()
		cancel(nil)
		a.deps.Quota.Release(req.ID)
		a.queue.remove(func(e entry) bool { return e.Request == req.ID })
		if parent.Err() == nil || t.entry.state == served { // otherwise the daemon may be stopping, and the caller will come back
			a.forgetPlace(req.ID)
		}
	}
	err = a.queue.update(func(queue []entry) (entry, error) {
		// Tenants and operators each have this limit, so that tenants cannot fill the queue.
		if t.entry.waits && len(filter(queue, func(e entry) bool { return e.waits && e.fromTenant() == t.entry.fromTenant() })) >= maxWaiters {
			return entry{}, api.Errorf(api.ErrUnavailable, "%d requests wait for GPUs already, which is the limit: retry later", maxWaiters)
		}
		return t.entry, nil
	})
	if err != nil {
		leave(err)
	}
	return ctx, t, leave, err
}

func (t *Ticket) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	if t.timeout.IsZero() {
		return context.WithCancel(ctx)
	}
	return context.WithDeadline(ctx, t.timeout)
}

// applySettings brings a request from an annotation up to date with the daemon's settings. The request keeps its place.
func (t *Ticket) applySettings() {
	if t.request.Current == nil {
		return
	}
	current := t.request.Current()
	if current.Resource != t.request.Resource {
		t.request.Resource, t.entry.resolved = current.Resource, false
	}
	t.request.Terms = current.Terms
	t.entry.namespaceLimit, t.entry.blocksUntil = current.NamespaceLimit, t.entry.Since+ledger.Uptime(current.Patience)
}

// PublicReason says why the request has ended with an error of the kind [api.ErrInsufficient], in words that name no other pod.
func (t *Ticket) PublicReason(outcome error) string {
	if _, refused := errors.AsType[*refusal](outcome); !refused && t.publicReason != "" { // it has given up waiting
		return t.publicReason
	}
	return publicReason(outcome)
}
