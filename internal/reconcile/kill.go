package reconcile

import (
	"context"
	"slices"
	"syscall"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// killOverdue sends SIGKILL on time to the holders that /proc shows. The step holders also does that, for every holder,
// but it can be waiting for the driver, and another pod may already have the GPU.
func (r *Reconciler) killOverdue(_ context.Context, t target.Target) (result Result, _ error) {
	var due ledger.Attachments
	all := r.deps.Ledger.View().Attachments
	for _, a := range all.Of(t).In(ledger.Revoking) {
		switch how := a.Revocation; {
		case how.OnBusy != ledger.Kill || a.KillTimedOut():
		case a.IsMoveSource() && !all.HasDestinationOf(a): // the move has failed, so the holders keep their GPU
		case how.KillAt.IsZero() && how.Grace > 0: // the grace period starts with the first search
		case how.KillAt.IsZero() && r.Requests.IsInFlight(a): // the request must find the holders first, to warn of a main process
		case time.Until(how.KillAt) > 0:
			result = result.Merge(requeueAfter(time.Until(how.KillAt)))
		default:
			due = append(due, a)
		}
	}
	if len(due) == 0 {
		return result, nil
	}
	found, err := r.Observer.search(due, nil)
	// A change during the search runs this step again.
	if !slices.ContainsFunc(found.holders, CanSignal) || len(r.current(due).Unchanged(due)) < len(due) {
		return result, err
	}
	return result, r.deps.Processes.Signal(found.ref, found.queries, syscall.SIGKILL)
}
