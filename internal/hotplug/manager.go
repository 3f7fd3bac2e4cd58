// Package hotplug has one function for each request: attach, detach, scale, move, renew, the pods' annotations,
// the requests of programs in pods, and the queries.
//
// A request is validated and recorded in the ledger. Package allocate then reserves its GPUs, and package reconcile changes
// its container. If the caller leaves or the daemon crashes, the reconciler finishes or undoes the request by itself.
package hotplug

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/allocate"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reconcile"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Dependencies are what a [Manager] calls.
type Dependencies struct {
	Ledger     *ledger.Ledger
	Allocator  *allocate.Allocator
	Reconciler *reconcile.Reconciler
	Quota      allocate.Quota
	Cluster    interface {
		Pod(ctx context.Context, namespace, name string) (target.Pod, bool, error)
	}
	Driver interface {
		Inventory() ([]device.GPU, error)
	}
	Events target.Recorder
	Uptime func() ledger.Uptime
}

// Manager serves the requests of one node.
type Manager struct {
	deps Dependencies
	// requests makes a retry wait for the first try. annotations serves one annotation of a pod at a time.
	requests    async.Locks[string]
	annotations async.Locks[target.Target]
	// surpluses keeps two requests from each detaching a pod's surplus.
	surpluses async.Locks[target.Target]
}

// New returns a manager.
func New(deps Dependencies) *Manager { return &Manager{deps: deps} }

// request identifies a call that changes something.
type request struct{ id, digest string }

// newInternalRequest identifies a detach for an annotation or a program in a pod. Nobody retries it by its ID, so it gets no receipt.
func newInternalRequest() request { return request{id: ledger.NewID()} }

func (r request) isInternal() bool { return r.digest == "" }

// begin locks a request's ID until end is called. params must have their defaults filled in.
func (m *Manager) begin(ctx context.Context, method, id string, params any) (r request, end func(), err error) {
	text, err := json.Marshal(params)
	if err != nil {
		return request{}, nil, err
	}
	sum := sha256.Sum256(append([]byte(method), text...))
	if r = (request{id: id, digest: fmt.Sprintf("%x", sum[:12])}); id == "" {
		r.id = ledger.NewID()
	}
	unlock, err := m.requests.Lock(ctx, r.id)
	if err != nil {
		return request{}, nil, err
	}
	if receipt, ok := m.receipt(r.id); ok && receipt.Digest != r.digest {
		unlock()
		return request{}, nil, invalid("request ID %q was used for another request: choose a new one", id)
	}
	return r, unlock, nil
}

func (m *Manager) receipt(id string) (ledger.Receipt, bool) {
	return m.deps.Ledger.View().ReceiptOf(id)
}

func (m *Manager) attachments() ledger.Attachments { return m.deps.Ledger.View().Attachments }

// current returns attachments as they are now, without those that have left the ledger.
func (m *Manager) current(list ledger.Attachments) ledger.Attachments {
	return m.attachments().Where(list.Has)
}

// finishPendingAttaches waits for the attaches to a container that are in progress, and finishes or undoes those that a crash left.
// Afterwards the ledger has the container's true count.
func (m *Manager) finishPendingAttaches(ctx context.Context, t target.Target) error {
	r := m.deps.Reconciler
	if err := r.Requests.AwaitAttaches(ctx, t); err != nil {
		return err
	}
	// The reconciler's steps would treat a cancelled context as a failure of the API server, so they get one that is never cancelled.
	work := context.WithoutCancel(ctx)
	err := async.UntilDeadline(ctx, func() error {
		if list := m.attachments().Of(t).Except(r.Requests.IsInFlight); len(list.In(ledger.Reserving, ledger.Granting)) > 0 || list.Any(ledger.Attachment.IsMoveSource) {
			_ = r.Reconcile(work, t) // a step that fails here runs again in the background, which reports it
		}
		return r.AdoptOrphans(work, t)
	})
	if errors.Is(err, async.ErrDeadline) {
		return api.Errorf(api.ErrUnavailable, "an interrupted attach or move of the container has not been finished or undone in time: see `gpuhotplugctl status`, then retry")
	}
	return err
}

// release releases the attachments that have no holders left, and gives back those whose revocation was cancelled.
func (m *Manager) release(ctx context.Context, list ledger.Attachments) (result reconcile.Result, err error) {
	for _, t := range list.Targets() {
		_, grantErr := m.deps.Reconciler.Grant(ctx, t, m.current(list.Of(t)).In(ledger.Attached))
		released, releaseErr := m.deps.Reconciler.Release(ctx, t, list)
		result, err = result.Merge(released), errors.Join(err, grantErr, releaseErr)
	}
	return result, err
}

// pause waits between two searches for holders. It reports false if the caller has left.
func pause(ctx context.Context) bool {
	async.ReportProgress(ctx, "waiting for the processes that hold the GPUs to end")
	return async.Sleep(ctx, reconcile.HolderPoll)
}

// withWait limits ctx to a request's wait time, if it has one.
func withWait(ctx context.Context, wait api.Duration) (context.Context, context.CancelFunc) {
	if wait == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, max(time.Duration(wait), allocate.MinTimeout))
}
