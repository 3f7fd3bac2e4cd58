package reconcile

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// ClearHolders revokes access to GPUs that are in the phase Revoking, and deals with the processes that still hold them.
// A GPU without holders goes on to Releasing. ClearHolders does not wait for a process: call it again after [Result.RequeueAfter].
func (r *Reconciler) ClearHolders(ctx context.Context, list ledger.Attachments) (Result, error) {
	return r.clearHolders(ctx, list, true)
}

func (r *Reconciler) clearHoldersInBackground(ctx context.Context, t target.Target) (Result, error) {
	return r.clearHolders(ctx, r.withoutRequest(t), false)
}

// clearHolders is the only function that takes an attachment out of Revoking, so its search cannot be overtaken by a new grant.
func (r *Reconciler) clearHolders(ctx context.Context, list ledger.Attachments, forRequest bool) (result Result, err error) {
	list = r.current(list).Where(func(a ledger.Attachment) bool { return a.Phase == ledger.Revoking || a.IsMoveSource() })
	for _, t := range list.Targets() { // first, since a lock or a search may take long
		_, failure := r.revoke(ctx, t)
		err = errors.Join(err, failure)
	}
	for _, t := range list.Targets() { // they are sorted, so two callers cannot deadlock
		unlock, failure := r.locks.Lock(ctx, lockKey{t, holdersLock})
		if failure != nil {
			return result, errors.Join(err, failure)
		}
		defer unlock()
	}
	result = r.cancelFailedMoves(list)

	// Until access is revoked a process can open the GPU at any moment, so a search proves nothing.
	list = r.current(list).In(ledger.Revoking)
	revoked := list.Where(r.isRevoked)
	searches := map[target.Target]searchResult{}
	for _, t := range list.Targets() {
		found, poll, failure := r.searchRevoked(list.Of(t), forRequest)
		if err = errors.Join(err, failure); failure != nil {
			list = list.Except(list.Of(t).Has)
			continue
		}
		searches[t], result = found, result.Merge(Result{Holders: found.holders, Warnings: found.warnings, RequeueAfter: poll})
	}
	if len(list) == 0 {
		return result, err
	}
	held := list.Where(func(a ledger.Attachment) bool { return len(HoldersOf(searches[a.Target].holders, a)) > 0 })
	toKill := r.recordSearch(list, held, revoked, result.Holders)
	for _, t := range toKill.Targets() {
		signalled, failure := r.signalHolders(toKill.Of(t), searches[t])
		result, err = result.Merge(signalled), errors.Join(err, failure)
	}
	return result, err
}

// isRevoked reports whether our rules no longer let the container open the GPU, other than through an attachment that stays:
// another replica of the GPU, or a MIG device with the same parent.
func (r *Reconciler) isRevoked(a ledger.Attachment) bool {
	state := r.deps.Ledger.View()
	grant, _ := state.GrantTo(a.Target)
	return !slices.ContainsFunc(subtract(a.GPU.Files, usable(state.Attachments.Of(a.Target)).GPUFiles()), grant.Allows)
}

// searchRevoked finds the holders in one container, and says when to search again. The wait for a holder can last for days, and
// polling NVML would keep the kernel module from being unloaded. So the driver is not asked while /proc shows a confirmed
// holder of each GPU, and is otherwise asked seldom. No GPU is released without asking it.
func (r *Reconciler) searchRevoked(list ledger.Attachments, forRequest bool) (_ searchResult, poll time.Duration, _ error) {
	poll = WaitPoll
	if !list.Any(func(a ledger.Attachment) bool { return needsEveryHolder(a, forRequest) }) {
		// After an error, the driver's list may let the search succeed.
		found, err := r.Observer.search(list, nil)
		if err == nil && found.allConfirmed() {
			return found, poll, nil
		}
		poll = ResyncInterval / 2
	}
	found, err := r.Observer.search(list, r.Observer.driverPIDs(list))
	return found, poll, err
}

// needsEveryHolder reports whether a's holders are about to be signalled, or named in an answer.
// A SIGKILL without a grace period does not wait for the driver: the next search finds the holders that /proc did not show.
func needsEveryHolder(a ledger.Attachment, forRequest bool) bool {
	how := a.Revocation
	if how.OnBusy != ledger.Kill {
		return a.IsCancellable()
	}
	if how.KillAt.IsZero() {
		return how.Grace > 0
	}
	return !time.Now().Before(how.KillAt) && (forRequest || !a.KillTimedOut())
}

// recordSearch changes the phases after a search, and returns the attachments whose holders are to be signalled.
func (r *Reconciler) recordSearch(searched, held, revoked ledger.Attachments, holders []api.Process) (toKill ledger.Attachments) {
	// Idleness kills only processes that were seen idle. Any other holder cancels the revocation.
	idle := searched.Where(func(a ledger.Attachment) bool { return a.IsCancellable() && len(a.IdleHolders) > 0 })
	if idle.Any(func(a ledger.Attachment) bool {
		return slices.ContainsFunc(HoldersOf(holders, a), func(h api.Process) bool { return !slices.Contains(a.IdleHolders, h.PID) })
	}) {
		idle = nil
	}
	// A request is all or nothing, so one holder cancels the revocation of all its GPUs.
	cancellable := searched.Where(ledger.Attachment.IsCancellable).Except(idle.Has)
	cancelled := cancellable.Where(func(a ledger.Attachment) bool {
		return cancellable.Where(held.Has).Any(func(b ledger.Attachment) bool { return b.Revocation.Request == a.Revocation.Request })
	})
	cleared := searched.Where(revoked.Has).Except(held.Has).Except(cancelled.Has)
	toKill = held.Where(func(a ledger.Attachment) bool { return a.Revocation.OnBusy == ledger.Kill || idle.Has(a) })
	if len(idle)+len(cancelled)+len(cleared) == 0 {
		return toKill
	}
	r.deps.Ledger.Update(func(s *ledger.State) {
		unchanged := s.Attachments.Unchanged(searched)
		s.Edit(unchanged.Where(idle.Has), func(a *ledger.Attachment) { a.Revocation.OnBusy = ledger.Kill })
		s.Transition(ledger.OnUnheld, cleared, nil)
		for _, a := range unchanged.Where(cancelled.Has) {
			s.ForgetReceipt(a.Revocation.Request)
		}
		s.Transition(ledger.OnCancel, unchanged.Where(cancelled.Has), func(a *ledger.Attachment) { a.Revocation, a.IdleHolders = ledger.Revocation{}, nil })
	})
	return r.current(toKill).Where(func(a ledger.Attachment) bool { return a.Revocation.OnBusy == ledger.Kill })
}

// signalHolders sends one container's holders SIGTERM once, and SIGKILL whenever they are found after their grace period.
func (r *Reconciler) signalHolders(held ledger.Attachments, found searchResult) (result Result, err error) {
	queries := map[syscall.Signal][]container.GPUQuery{}
	for _, a := range held {
		own := filter(HoldersOf(found.holders, a), CanSignal)
		if len(own) == 0 {
			continue
		}
		if slices.ContainsFunc(own, func(h api.Process) bool { return h.PID == found.ref.PID }) {
			result.Warnings = []api.Warning{warning(api.WarnEndedInit, "the first process of %v held the GPU: ending it stops the container", a.Target)}
		}
		if !a.KillTimedOut() {
			result.RequeueAfter = HolderPoll
		}
		query := filter(found.queries, func(q container.GPUQuery) bool { return q.UUID == a.GPU.UUID })
		switch killAt := a.Revocation.KillAt; {
		case killAt.IsZero() && a.Revocation.Grace > 0:
			queries[syscall.SIGTERM] = append(queries[syscall.SIGTERM], query...)
		case !time.Now().Before(killAt):
			queries[syscall.SIGKILL] = append(queries[syscall.SIGKILL], query...)
		}
	}
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		if len(queries[signal]) > 0 {
			err = errors.Join(err, r.deps.Processes.Signal(found.ref, queries[signal], signal))
		}
	}
	// The grace period starts even if no signal could be sent. Otherwise a tenant could keep it from ever starting.
	r.edit(held.Where(func(a ledger.Attachment) bool { return a.Revocation.KillAt.IsZero() }), func(a *ledger.Attachment) {
		if a.Revocation.KillAt.IsZero() {
			a.Revocation.KillAt = time.Now().Add(time.Duration(a.Revocation.Grace))
		}
	})
	return result, err
}
