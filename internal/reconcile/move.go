package reconcile

import (
	"context"
	"errors"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// A move is two attachments of one GPU. The source is revoked and cleared of holders as in a detach, but keeps its slave pod.
// Only then does the destination take that slave pod over. The source stays in the ledger until the destination is attached,
// and gets the GPU back if the destination is aborted. So at most one of the two can ever use the GPU.

// sourcesOf returns the attachments that are still going to hand their GPUs to the destinations.
func sourcesOf(all, destinations ledger.Attachments) ledger.Attachments {
	return all.Where(func(a ledger.Attachment) bool {
		return a.IsMoveSource() && a.IsReserved() && destinations.HasDestinationOf(a)
	})
}

// takeOverSlaves gives the destinations of one move their sources' slave pods. It returns false while the sources still have holders.
func (r *Reconciler) takeOverSlaves(destinations ledger.Attachments) (ready bool, err error) {
	sources := sourcesOf(r.deps.Ledger.View().Attachments, destinations)
	held := sources.In(ledger.Revoking)
	switch {
	case len(sources) < len(destinations):
		return false, api.Errorf(api.ErrUnavailable, "a GPU was opened, taken back or lost its slave pod during the move: retry")
	case held.Any(ledger.Attachment.KillTimedOut):
		return false, api.Errorf(api.ErrBusy, "the GPU may still be held: see `gpuhotplugctl list`, then retry")
	case len(held) > 0:
		return false, nil
	}
	err = r.deps.Ledger.Commit(func(s *ledger.State) error {
		cleared := sourcesOf(s.Attachments, destinations).In(ledger.Releasing)
		if len(cleared) < len(destinations) || len(s.Attachments.Unchanged(destinations)) < len(destinations) {
			return ErrInterrupted
		}
		s.Transition(ledger.OnReserved, destinations, func(a *ledger.Attachment) {
			source := cleared[slices.IndexFunc(cleared, func(source ledger.Attachment) bool { return source.ID == a.From })]
			a.SlavePod, a.DeviceID, a.Mislabelled = source.SlavePod, source.DeviceID, true
		})
		return nil
	})
	return err == nil, err
}

// cancelFailedMoves gives sources their GPUs back once their destinations have left the ledger. The caller holds holdersLock.
func (r *Reconciler) cancelFailedMoves(list ledger.Attachments) Result {
	failed := func(all ledger.Attachments) ledger.Attachments {
		return all.Where(list.Has).Where(ledger.Attachment.IsMoveSource).Except(all.HasDestinationOf)
	}
	if len(failed(r.deps.Ledger.View().Attachments)) > 0 {
		r.deps.Ledger.Update(func(s *ledger.State) {
			s.Transition(ledger.OnCancel, failed(s.Attachments), func(a *ledger.Attachment) {
				a.Mislabelled, a.Revocation = a.Mislabelled || a.Phase == ledger.Releasing, ledger.Revocation{}
			})
		})
	}
	if r.current(list).Any(ledger.Attachment.IsMoveSource) { // a change of the destination does not wake this container
		return requeueAfter(WaitPoll)
	}
	return Result{}
}

func (r *Reconciler) relabelInBackground(ctx context.Context, t target.Target) (Result, error) {
	return Result{}, r.relabel(ctx, r.withoutRequest(t))
}

// relabel keeps each slave pod naming its target and its terms, since a lost ledger is rebuilt from those.
func (r *Reconciler) relabel(ctx context.Context, list ledger.Attachments) (err error) {
	for _, name := range r.stale(list).SlavePods() {
		err = errors.Join(err, r.relabelSlave(ctx, name, list))
	}
	return err
}

func (r *Reconciler) relabelSlave(ctx context.Context, name string, list ledger.Attachments) error {
	// The lock is for the slave pod, so that the source of a move cannot overwrite what its destination wrote.
	unlock, err := r.locks.Lock(ctx, lockKey{name: name})
	if err != nil {
		return err
	}
	defer unlock()
	stale := r.stale(r.current(list)).Where(func(a ledger.Attachment) bool { return a.SlavePod == name })
	if len(stale) == 0 {
		return nil
	}
	t := stale[0].Target
	err = r.deps.Slaves.Relabel(ctx, name, reserve.Spec{Target: t, Terms: stale[0].Terms})
	// A refusal has changed nothing, so it must not keep the source of a move from getting its GPU back.
	if slaves, _ := r.deps.Slaves.CachedSlaves(); err == nil || errors.Is(err, api.ErrDenied) && slaves[name].Target == t {
		r.edit(stale.Where(isMislabelled), func(a *ledger.Attachment) { a.Mislabelled = false })
	}
	return err
}

// stale returns the attachments whose slave pod may not describe them.
func (r *Reconciler) stale(list ledger.Attachments) ledger.Attachments {
	slaves, _ := r.deps.Slaves.CachedSlaves()
	return usable(list).Where(func(a ledger.Attachment) bool {
		slave, known := slaves[a.SlavePod]
		return a.Mislabelled || known && (slave.Target != a.Target || slave.Terms != a.Terms)
	})
}

func isMislabelled(a ledger.Attachment) bool { return a.Mislabelled }
