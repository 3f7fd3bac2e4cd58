package reconcile

import (
	"context"
	"sync"

	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Requests are the requests in flight. Such a request grants, clears and releases its own attachments. The background steps
// leave those alone meanwhile, so that the request gets the results. They are revoked all the same.
type Requests struct {
	ledger *ledger.Ledger
	// inFlight has the requests' IDs.
	inFlight sync.Map
	// ended is broadcast when a request ends.
	ended async.Signal
}

// Begin marks a request as in flight until it calls done.
func (r *Requests) Begin(id string) (done func()) {
	r.inFlight.Store(id, true)
	return func() {
		r.inFlight.Delete(id)
		r.ended.Broadcast()
	}
}

// IsInFlight reports whether a request in flight is working on the attachment.
func (r *Requests) IsInFlight(a ledger.Attachment) (inFlight bool) {
	switch a.Revocation.Reason {
	case "", ledger.Undone:
		_, inFlight = r.inFlight.Load(a.Request)
		return inFlight && a.Phase != ledger.Attached
	case ledger.Detached, ledger.Moving, ledger.Moved:
		_, inFlight = r.inFlight.Load(a.Revocation.Request)
		return inFlight
	}
	return false // the daemon's own causes never wait for a request
}

// AwaitAttaches waits until no request is attaching GPUs to the container.
func (r *Requests) AwaitAttaches(ctx context.Context, t target.Target) error {
	idle := func() bool {
		return !r.ledger.View().Attachments.Of(t).In(ledger.Reserving, ledger.Granting).Except(ledger.Attachment.IsMoveDestination).Any(r.IsInFlight)
	}
	if idle() {
		return nil
	}
	return async.Await(ctx, func(ctx context.Context) error { return r.ended.Until(ctx, idle) })
}
