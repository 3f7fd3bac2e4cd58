package ondemand

import (
	"context"
	"fmt"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	// holderPoll is the time between samples of a GPU that no connection keeps. A process can hold it without our library.
	holderPoll = time.Second
	// firstHolderPoll is the shortest time between samples, which applies right after a program has disconnected.
	firstHolderPoll = 10 * time.Millisecond
	// reconnectTime is how long after the daemon's start the programs have to connect again.
	reconnectTime = 5 * time.Second
)

// releaseWhenUnused runs for as long as the container has GPUs that go back once they are unused.
func (s *Service) releaseWhenUnused(ctx context.Context, c *containerState) {
	newBackoff := func() wait.Backoff {
		return wait.Backoff{Duration: 50 * time.Millisecond, Factor: 2, Steps: math.MaxInt, Cap: 10 * time.Second}
	}
	for backoff := newBackoff(); ctx.Err() == nil; {
		queueChanged := s.deps.Queue.QueueChanged()
		var releasable, used bool
		s.locked(func() {
			releasable, used = c.hasReleasable(), c.isUsed()
			c.releasing = releasable
		})
		if !releasable {
			return
		}
		wake, next := c.wake, (<-chan time.Time)(nil)
		if used {
			queueChanged, backoff = nil, newBackoff()
		} else if pause, err := s.tryRelease(ctx, c); err == nil {
			next = time.After(pause)
		} else { // A full search has found a holder that the sample missed, or a dependency is down.
			wake, queueChanged, next = nil, nil, time.After(backoff.Step())
		}
		select {
		case <-ctx.Done():
		case <-wake:
		case <-queueChanged:
		case <-next:
		}
	}
}

// tryRelease releases the container's GPUs if that is due. Otherwise it returns when to try again.
func (s *Service) tryRelease(ctx context.Context, c *containerState) (pause time.Duration, _ error) {
	if err := c.detaching.Acquire(ctx, 1); err != nil {
		return 0, err
	}
	defer c.detaching.Release(1)
	return s.releaseIfDue(ctx, c)
}

// releaseIfDue is tryRelease for a caller that holds c.detaching.
func (s *Service) releaseIfDue(ctx context.Context, c *containerState) (pause time.Duration, _ error) {
	var skip, waits bool
	var unused, up time.Duration
	s.locked(func() {
		skip, waits = c.isUsed() || !c.hasReleasable() || s.started.IsZero(), len(c.connections) > 0
		up = time.Since(s.started)
		unused = min(time.Since(c.lastUse), up)
	})
	if skip {
		return holderPoll, nil
	} else if left := reconnectTime - up; left > 0 {
		return left, nil
	}
	if held, err := s.deps.Manager.IsHeld(c.target); held || err != nil {
		// An exiting process can close its connection before its device files, so the samples start fast and slow down.
		s.locked(func() { c.lastUse, pause = time.Now(), time.Since(c.lastDisconnect) })
		return min(max(pause, firstHolderPoll), holderPoll), err
	}
	after := s.deps.Config.Get().OnDemand.ReleaseAfter
	why := fmt.Sprintf("nothing had used it for %v", after)
	if s.deps.Manager.IsWanted(c.target) {
		why = "nothing was using it, and another request was waiting"
	} else if waits { // A program is waiting for more GPUs, and will use these too.
		return holderPoll, nil
	} else if unused < after {
		return min(holderPoll, after-unused), nil
	}
	s.locked(func() { c.detachReason = why })
	defer s.locked(func() { c.detachReason = "" })
	start := time.Now()
	result, err := s.deps.Manager.ReleaseForPod(ctx, c.target)
	if len(result.Attachments) > 0 { // A failure is retried, or finishes by itself.
		s.audit(c, "release", result, nil, start)
	}
	return holderPoll, err
}
