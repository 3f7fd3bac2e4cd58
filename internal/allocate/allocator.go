// Package allocate decides which request gets which GPU next, and reserves the GPUs. It never touches a container.
//
// The rules are the pure function decide, in decide.go. A [Ticket] takes one request through the queue.
package allocate

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Placeholders are the slave pods that stand for waiting requests in the scheduler's queue. See [reserve.Placeholders].
type Placeholders interface {
	List() []reserve.Slave
	Names() []string
	Sync(ctx context.Context, wanted func() ([]reserve.Spec, bool)) error
	Keep(ctx context.Context, slaves []string, wanted []reserve.Spec) []string
}

// Pool is the node's devices as the kubelet and the API server see them. See [reserve.Pool].
type Pool interface {
	reserve.ClassChooser
	Allocatable(context.Context) ([]reserve.Device, error)
	Allocations(context.Context) (reserve.Allocations, error)
	CanPreempt() bool
	Cordoned(context.Context) (bool, error)
	Changed() <-chan struct{}
	Prefetch(context.Context)
	Release(ctx context.Context, slaves []string) (released []string, err error)
}

// Driver lists the node's GPUs. It starts NVML only if its last inventory may be wrong about the devices with these IDs.
type Driver interface {
	InventoryFor(ids []string) ([]device.GPU, error)
}

// Dependencies are what an [Allocator] calls. Every call has a timeout of its own.
type Dependencies struct {
	Ledger       *ledger.Ledger
	Reserver     reserve.Reserver
	Placeholders Placeholders
	Quota        Quota
	Pool         Pool
	Pods         reserve.PodChecker
	Driver       Driver
	// Waited is told of each request that leaves the queue after it had to wait. It must not block.
	Waited func(source string, outcome error, waited time.Duration)
	Uptime func() ledger.Uptime
	Log    *slog.Logger
}

// Allocator has the node's queue of requests for GPUs.
type Allocator struct {
	deps   Dependencies
	queue  queue
	poller poller
}

// New returns an allocator. Requests that were waiting when the daemon stopped keep their places for a moment.
func New(deps Dependencies) *Allocator {
	a := &Allocator{deps: deps}
	a.poller.last.Store(&pollResult{})
	for _, stored := range deps.Ledger.View().Queue {
		a.queue.put(entry{QueueEntry: stored, state: waiting, blocksUntil: deps.Uptime() + ledger.Uptime(reconnectTime)})
	}
	return a
}

// Run does the allocator's background work until ctx ends.
func (a *Allocator) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	tasks.Go(func() { a.runLost(ctx) })
	tasks.Go(func() { a.runPlaceholders(ctx) })
	tasks.Wait()
}

// Prefetch starts to read what the next reservation needs from the API server.
func (a *Allocator) Prefetch(ctx context.Context) { a.deps.Pool.Prefetch(ctx) }

// IsReserving reports whether slave pods are being created for a container. They are not in the ledger until that is done.
func (a *Allocator) IsReserving(t target.Target) bool {
	return slices.ContainsFunc(a.queue.list(), func(e entry) bool { return e.target == t && e.state == reserving })
}

const (
	// cleanupLimit is how long a request waits for its unused slave pods to go. Other requests may be waiting for it.
	cleanupLimit = 6 * time.Second
	// cleanupTime is how long it may still do so after its deadline.
	cleanupTime = 500 * time.Millisecond
)

// releaseUnused releases those of a reservation's slave pods that the ledger does not have.
// A slave pod that a crash or a failure leaves behind is an orphan, which the reconciler deletes.
func (a *Allocator) releaseUnused(ctx context.Context, t target.Target, slaves []string) {
	kept := a.deps.Ledger.View().Attachments.SlavePods()
	unused := slices.DeleteFunc(slaves, func(name string) bool { return slices.Contains(kept, name) })
	if len(unused) == 0 {
		return
	}
	cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupLimit)
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(cleanupTime, cancel) })()
	if _, err := a.deps.Pool.Release(cleanup, unused); err != nil && !errors.Is(err, context.Canceled) {
		a.deps.Log.Warn("unused slave pods will be deleted later", "target", t.String(), "error", err)
	}
}
