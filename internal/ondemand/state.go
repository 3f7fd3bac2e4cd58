package ondemand

import (
	"cmp"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podapi"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// An attach or a detach costs the API server and the kubelet work, so a container gets far fewer of them than requests.
const changeRate, changeBurst = 1, 10

// containerState is what the service remembers about one container, across its restarts. It is not stored.
type containerState struct {
	target target.Target
	// detaching is held during a release, and to add a connection. So no program is told that it has a GPU which is being released.
	detaching *semaphore.Weighted
	// attaching gives the container one place in the queue, however many of its programs wait.
	attaching *semaphore.Weighted
	changes   *rate.Limiter
	// wake has a value when the container's connections or attachments have changed.
	wake chan struct{}

	// The remaining fields are under Service.mu.
	attachments []api.Attachment
	// optedIn says that the container has made a request. requests counts those in progress.
	optedIn  bool
	requests int
	// connections are those that keep the GPUs attached. Each has its channel for notes, and the count of GPUs that it
	// waits for, which is 0 once it has been served.
	connections map[chan string]int
	// lastShortage is when a request last failed for lack of free GPUs.
	lastShortage time.Time
	// lastDisconnect is when a connection last closed. lastUse is that too, or when a holder was last seen.
	lastDisconnect, lastUse time.Time
	// verifiedRun is the run of the container that is known to have access to attachments.
	verifiedRun string
	// refusal says why the latest request for GPUs failed. It is empty if that request did not fail.
	refusal string
	// releasing says that a goroutine runs releaseWhenUnused.
	releasing bool
	// detachReason explains the detach that this package is making, if any.
	detachReason string
	lastLoss     *podapi.Loss
	// lossUnreported says that the last loss was not the container's doing, and that no program has been told of it since.
	lossUnreported bool
}

func newContainerState(t target.Target) *containerState {
	return &containerState{
		target: t, detaching: semaphore.NewWeighted(1), attaching: semaphore.NewWeighted(1), changes: rate.NewLimiter(changeRate, changeBurst),
		wake: make(chan struct{}, 1), connections: map[chan string]int{},
	}
}

func (c *containerState) setAttachments(list []api.Attachment) {
	if slices.Equal(c.attachments, list) {
		return
	}
	for _, a := range list {
		unchanged := slices.ContainsFunc(c.attachments, func(old api.Attachment) bool { return old.ID == a.ID && old.State == a.State })
		switch reason := ledger.Reason(a.Reason); {
		case a.State == api.StateGranting:
			c.lastUse = time.Now()
		case unchanged:
		case a.State == api.StateReleasing && reason != ledger.Undone:
			c.recordLoss(reason)
		case a.State == api.StateRevoking && (reason == ledger.Detached && c.detachReason == "" || reason == ledger.Moving): // The other reasons have Events.
			c.broadcast("an administrator or the pod's owner is taking " + a.GPU.UUID + " back")
		}
	}
	c.attachments, c.verifiedRun = list, ""
	async.Notify(c.wake)
}

// broadcast sends a line of text to every connected program.
func (c *containerState) broadcast(text string) {
	for notes := range c.connections {
		select {
		case notes <- text:
		default: // The program does not read its notes.
		}
	}
}

func (c *containerState) recordLoss(reason ledger.Reason) {
	message := reason.Explain()
	if reason == ledger.Detached {
		message = cmp.Or(c.detachReason, "an administrator or the pod's owner detached it")
	}
	c.lastLoss = &podapi.Loss{Time: time.Now().UTC().Truncate(time.Second), Reason: string(reason), Message: message}
	c.lossUnreported = reason != ledger.Detached || c.detachReason == ""
}

// usable counts the GPUs that a run of the container is known to be able to open.
func (c *containerState) usable(run string) (count int) {
	for _, a := range c.attachments {
		if a.State == api.StateAttached && c.verifiedRun == run {
			count++
		}
	}
	return count
}

// count is how many GPUs the container has or is about to get.
func (c *containerState) count() (count int) {
	for _, a := range c.attachments {
		if a.Reason == "" {
			count++
		}
	}
	return count
}

// isUsed reports whether a connection has the container's GPUs, or is about to. Those that wait for more do not count, or two
// containers that each have half of what they need would block each other.
func (c *containerState) isUsed() bool {
	for _, needed := range c.connections {
		if needed <= c.count() {
			return true
		}
	}
	return false
}

// hasReleasable reports whether the container has a GPU that goes back once it is unused.
func (c *containerState) hasReleasable() bool {
	return slices.ContainsFunc(c.attachments, func(a api.Attachment) bool {
		return a.Source == api.SourcePod && !a.Kept && !a.AttachedAt.IsZero() && a.Reason == ""
	})
}

func (c *containerState) isIdle() bool {
	return len(c.attachments) == 0 && c.requests == 0 && !c.releasing
}

// isForgettable is true for a container that has only had GPUs in other ways.
func (c *containerState) isForgettable() bool { return c.isIdle() && !c.optedIn }
