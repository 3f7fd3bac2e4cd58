package allocate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

const (
	// RetryLimit is the longest pause after an attempt that failed because a dependency was down.
	RetryLimit = 8 * time.Second
	// CordonPoll is the time between checks of a cordoned node.
	CordonPoll = 2 * time.Second
	// roomPollLimit is the longest time between checks for room on a node whose pods do not change. A check reads every pod.
	roomPollLimit = time.Minute
)

func newRetries() wait.Backoff {
	return wait.Backoff{Duration: 500 * time.Millisecond, Factor: 2, Steps: math.MaxInt, Cap: roomPollLimit}
}

// Wait is called after a failed attempt of a request that waits. It returns nil when another attempt is worth making, and otherwise
// the error for the request's caller. It calls checkTarget twice a second. While GPUs are short, it does not call the API server.
func (t *Ticket) Wait(ctx context.Context, failure error, checkTarget func(context.Context) error) error {
	a := t.allocator
	if errors.Is(failure, api.ErrDenied) && !isOverQuota(failure) && errors.Is(a.checkCordon(ctx), errCordoned) {
		failure = errCordoned
	}
	t.holdOff(failure)
	if _, worthWaiting := t.entry.stateAfter(failure); worthWaiting && t.entry.resolved && ctx.Err() == nil {
		t.publicReason = publicReason(failure)
		failure = cmp.Or(t.acquireQuota(ctx, false), failure) // GPUs are held only for a request that could have them
	}
	t.pods, t.noRoom = a.poller.last.Load().pods, isSchedulerRefusal(failure)
	for cause := failure; ; {
		queueChanged, slavesChanged, ledgerChanged := a.queue.changed.Next(), a.deps.Pool.Changed(), a.deps.Ledger.Changed()
		if err := t.keepWaiting(ctx, cause); err != nil {
			return err
		}
		if len(a.releasing()) == 0 { // only the end of a release says that a GPU has become free
			ledgerChanged = nil
		}
		select {
		case <-ctx.Done():
			continue
		case <-queueChanged:
		case <-slavesChanged:
		case <-ledgerChanged:
		case <-time.After(t.nextPoll()):
		}
		if err := t.checkReady(ctx, checkTarget); err == nil {
			return nil
		} else if ctx.Err() == nil { // otherwise err only says that the context has ended
			cause = err
		}
	}
}

// checkReady returns what the request still waits for, or nil if it should make another attempt.
func (t *Ticket) checkReady(ctx context.Context, checkTarget func(context.Context) error) error {
	a := t.allocator
	t.applySettings()
	if !t.updateCount(a.current(snapshot{})) {
		return nil
	}
	p, pods, err := t.poll(ctx, checkTarget)
	if _, worthWaiting := t.entry.stateAfter(err); t.entry.resolved && (err == nil || worthWaiting) {
		err = cmp.Or(t.acquireQuota(ctx, true), err)
	}
	// Whatever failed before may be different once the rules allow the request again, or once a pod has ended.
	// Another request's attempt changes nothing, or two requests that keep failing would reset each other's back-off.
	if err != nil && !errors.Is(err, errBeingReserved) || isSchedulerRefusal(t.failure) && pods != t.pods {
		t.retryAt, t.retries = time.Time{}, newRetries()
	}
	if t.pods = pods; err != nil {
		return err
	}
	if time.Now().Before(t.retryAt) {
		return t.failure
	}
	// Ask the API server first, so that no slave pod is created only to be refused.
	if err = a.checkCordon(ctx); err == nil && t.noRoom {
		err = a.deps.Reserver.CheckRoom(ctx, t.reserveRequest(t.newAttachments(), p))
	}
	if err != nil {
		t.holdOff(err)
	}
	return err
}

// keepWaiting publishes what the request waits for, or returns the error with which it leaves the queue.
func (t *Ticket) keepWaiting(ctx context.Context, cause error) error {
	a := t.allocator
	next, worthWaiting := t.entry.stateAfter(cause)
	switch timedOut := t.entry.deadline != 0 && a.deps.Uptime() >= t.entry.deadline || errors.Is(ctx.Err(), context.DeadlineExceeded); {
	case errors.Is(context.Cause(ctx), api.ErrInsufficient):
		return context.Cause(ctx)
	case ctx.Err() != nil && (!timedOut || t.request.Wait == 0):
		return api.Errorf(api.ErrUnavailable, "the request has left the queue: its caller left, or the daemon is stopping")
	case !worthWaiting || timedOut && !t.entry.resolved:
		return cause
	case timedOut && isOverQuota(cause):
		return api.Errorf(api.ErrDenied, "waited for %v in vain: %w", t.request.Wait.Round(10*time.Millisecond), cause)
	case timedOut:
		return api.Errorf(api.ErrInsufficient, "waited for %v in vain: %s", t.request.Wait.Round(10*time.Millisecond), advice.OneLine(cause))
	}
	t.entry.reason, t.entry.wantsPlaceholders, t.publicReason = reasonOf(cause), t.wantsPlaceholders(ctx, cause), publicReason(cause)
	if t.entry.wantsPlaceholders && t.entry.spec.Priority.Preempts && len(t.entry.named) == 0 {
		t.entry.reason += "; the scheduler preempts pods of lower priority, if there are any"
	}
	t.entry.lacksClass = errors.Is(cause, reserve.ErrNotInClass)
	t.setState(next)
	if _, stored := a.deps.Ledger.View().PlaceOf(t.request.ID); !stored && t.entry.resolved {
		a.deps.Ledger.Update(func(s *ledger.State) { s.Queue = append(s.Queue, t.entry.QueueEntry) })
	}
	place := 1 + len(filter(before(a.queue.list(), t.entry), func(e entry) bool { return e.waits && e.Resource == t.entry.Resource }))
	async.ReportProgress(ctx, fmt.Sprintf("waiting for %s, place %d in the queue: %s", advice.CountOf(t.entry.Count, "GPU"), place, t.entry.reason))
	return nil
}

func (t *Ticket) nextPoll() time.Duration {
	pause, used := t.allocator.poller.untilNext(), t.polled
	if t.polled = nil; used != nil && t.allocator.isOutdated(used) { // the change came during the poll
		return 0
	}
	if t.entry.deadline != 0 {
		pause = min(pause, time.Duration(t.entry.deadline-t.allocator.deps.Uptime()))
	}
	return pause
}

// poll applies the rules to the snapshot that all waiting requests share. pods changes when the node's running pods do.
func (t *Ticket) poll(ctx context.Context, checkTarget func(context.Context) error) (_ plan, pods string, err error) {
	a := t.allocator
	if err := checkTarget(ctx); err != nil {
		return plan{}, "", err
	}
	polled := a.poll(ctx)
	if polled.err != nil || !t.entry.resolved {
		return plan{}, polled.pods, polled.err
	}
	t.polled = polled
	node := a.current(polled.node)
	node.inventory, node.staleInventory = t.inventory, true
	p, err := checkWaiter(node, a.queue.list(), t.entry)
	return p, polled.pods, err
}

func (a *Allocator) checkCordon(ctx context.Context) error {
	cordoned, err := a.deps.Pool.Cordoned(ctx)
	if cordoned {
		return errCordoned
	}
	return err
}

// holdOff records a failure, and when to try again if the rules allow it then.
func (t *Ticket) holdOff(failure error) {
	var pause time.Duration
	switch _, refused := errors.AsType[*refusal](failure); {
	case refused && t.failure == nil: // the first attempt was made without a poll
	case isOverQuota(failure): // no pause, because Quota.Acquire limits its own calls to the API server
	case errors.Is(failure, errCordoned):
		pause = CordonPoll
	case isSchedulerRefusal(failure):
		pause = t.retries.Step()
	default:
		pause = min(t.retries.Step(), RetryLimit)
	}
	t.failure, t.retryAt = failure, time.Now().Add(pause)
}
