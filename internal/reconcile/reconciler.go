// Package reconcile makes each container match the ledger.
//
// The work is a list of steps. Each step reads the ledger, observes one thing, acts, and records the result. The steps of a
// container run concurrently. The steps revoke and kill share no lock with a step that waits for the disk, the API server,
// the kubelet or the driver, so nothing slow holds them up.
//
// [Reconciler.Run] runs the steps whenever something changes. A request calls the same steps itself to get their results.
package reconcile

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/expiry"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const (
	// HolderPoll is the time between searches for holders that have been signalled.
	HolderPoll = 100 * time.Millisecond
	// WaitPoll is the time between checks of anything else that announces no change.
	WaitPoll = 500 * time.Millisecond
)

// step is one job of the reconciler.
type step struct {
	name string
	run  func(*Reconciler, context.Context, target.Target) (Result, error)
	// onEveryChange steps also run when a slave pod changes, and during a request. They cost nothing when there is nothing to do.
	onEveryChange bool
}

// steps has every step, with the file that it is in and what it may wait for.
var steps = [...]step{
	{"revoke", (*Reconciler).revoke, true},                     // revoke.go: the kernel and systemd
	{"kill", (*Reconciler).killOverdue, true},                  // kill.go: the pod's processes
	{"eviction", (*Reconciler).checkEviction, true},            // checks.go: the API server
	{"owner", (*Reconciler).checkOwner, false},                 // checks.go: the kubelet, the API server
	{"orphans", (*Reconciler).adoptOrphans, true},              // orphans.go: anything
	{"pod", (*Reconciler).checkPod, false},                     // checks.go: the API server
	{"holders", (*Reconciler).clearHoldersInBackground, false}, // holders.go: the pod's processes, the driver
	{"release", (*Reconciler).releaseInBackground, true},       // release.go: the disk, the API server, the kubelet
	{"relabel", (*Reconciler).relabelInBackground, true},       // move.go: the API server
	{"grant", (*Reconciler).grantInBackground, false},          // grant.go: the runtime, the disk, the kubelet
	{"expiry", (*Reconciler).warnAndReclaimIdle, false},        // expiry.go: the pod's processes, the driver
}

// Result is what a step found.
type Result struct {
	// Holders are the processes that hold GPUs which are being revoked.
	Holders  []api.Process
	Warnings []api.Warning
	// RequeueAfter is when the step wants to run again. It is 0 if only a change calls for that.
	RequeueAfter time.Duration
}

// Merge returns the sum of two results, without duplicates.
func (r Result) Merge(other Result) Result {
	r.Holders, r.Warnings = union(r.Holders, other.Holders), union(r.Warnings, other.Warnings)
	if r.RequeueAfter == 0 || other.RequeueAfter != 0 && other.RequeueAfter < r.RequeueAfter {
		r.RequeueAfter = other.RequeueAfter
	}
	return r
}

func requeueAfter(d time.Duration) Result { return Result{RequeueAfter: d} }

// Reconciler reconciles the containers of one node.
type Reconciler struct {
	// The steps and package hotplug share these two.
	Observer Observer
	Requests *Requests

	deps Dependencies
	// locks keep a step from running twice at once for a container.
	locks async.Locks[lockKey]
	// resyncs counts the periodic syncs.
	resyncs atomic.Uint64
	// kubeletCalls belongs to sharedAllocations.
	kubeletCalls singleflight.Group
	ping         chan struct{}

	mu       sync.Mutex
	statuses map[target.Target]*containerStatus
}

type lockKey struct {
	target target.Target
	name   string
}

// The locks that requests share with the steps. A goroutine takes accessLock last, and holds it only for calls to the kernel and systemd.
const (
	accessLock  = "access lock"
	grantLock   = "grant lock"
	holdersLock = "holders lock"
)

// containerStatus is what the steps remember about a container between runs. Losing it does no harm.
type containerStatus struct {
	// ownerChecked is the periodic sync in which checkOwner last asked the kubelet. They count from 1, so 0 means never.
	ownerChecked uint64
	// leases and idle belong to the step expiry, and are keyed by attachment ID.
	leases map[string]expiry.LeaseTracker
	idle   map[string]expiry.IdleTracker

	// These fields are under grantLock.
	// restarted says that a new run of the container has not got its GPUs yet.
	restarted bool
	// restoring says that access is missing for a known cause, so that putting it back is no repair.
	restoring bool
	// filesChecked is when the current run was last seen to have the driver's files.
	filesChecked time.Time

	// cleanupWarnings describe what could not be removed from the container, until a request reports it. They are under Reconciler.mu.
	cleanupWarnings []api.Warning
}

// New returns a reconciler, which does nothing by itself until [Reconciler.Run] is called.
func New(deps Dependencies) *Reconciler {
	return &Reconciler{
		Observer: Observer{ledger: deps.Ledger, devices: deps.Devices, processes: deps.Processes, driver: deps.Driver, log: deps.Log},
		Requests: &Requests{ledger: deps.Ledger},
		deps:     deps, ping: make(chan struct{}), statuses: map[target.Target]*containerStatus{},
	}
}

// Reconcile runs every step for a container once, in order. A step that fails does not stop the others.
func (r *Reconciler) Reconcile(ctx context.Context, t target.Target) (err error) {
	for _, s := range steps {
		_, failure := r.runStep(ctx, s, t)
		err = errors.Join(err, failure)
	}
	return err
}

func (r *Reconciler) runStep(ctx context.Context, s step, t target.Target) (Result, error) {
	unlock, err := r.locks.Lock(ctx, lockKey{t, s.name})
	if err != nil {
		return Result{}, err
	}
	defer unlock()
	return s.run(r, ctx, t)
}

func (r *Reconciler) attachments(t target.Target) ledger.Attachments {
	return r.deps.Ledger.View().Attachments.Of(t)
}

func (r *Reconciler) withoutRequest(t target.Target) ledger.Attachments {
	return r.attachments(t).Except(r.Requests.IsInFlight)
}

// current returns attachments as they are now, without those that have left the ledger.
func (r *Reconciler) current(list ledger.Attachments) ledger.Attachments {
	return r.deps.Ledger.View().Attachments.Where(list.Has)
}

// edit changes attachments in memory.
func (r *Reconciler) edit(list ledger.Attachments, change func(*ledger.Attachment)) {
	if len(list) > 0 {
		r.deps.Ledger.Update(func(s *ledger.State) { s.Edit(list, change) })
	}
}

func (r *Reconciler) statusOf(t target.Target) *containerStatus {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.statuses[t] == nil {
		r.statuses[t] = &containerStatus{}
	}
	return r.statuses[t]
}

func filter[E any](list []E, keep func(E) bool) []E {
	return slices.DeleteFunc(slices.Clone(list), func(e E) bool { return !keep(e) })
}

func subtract[E comparable](list, others []E) []E {
	return filter(list, func(e E) bool { return !slices.Contains(others, e) })
}

func union[E comparable](list, more []E) []E { return slices.Concat(list, subtract(more, list)) }
