package hotplug

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reconcile"
)

// Detach takes hot-plugged GPUs back, and returns once the scheduler has them. It revokes access before it waits for anything else.
// Once it is recorded, the detach finishes in the background even if ctx ends or an error says that it is not done yet.
func (m *Manager) Detach(ctx context.Context, req api.DetachRequest) (api.Result, error) {
	req.Grace = cmp.Or(req.Grace, new(api.Duration(defaultGrace)))
	if req.Pod != "" {
		req.Namespace = cmp.Or(req.Namespace, defaultNamespace)
	}
	if err := validateDetach(req); err != nil {
		return api.Result{}, err
	}
	r, end, err := m.begin(ctx, api.MethodDetach, req.RequestID, req)
	if err != nil {
		return api.Result{}, err
	}
	defer end()
	if receipt, ok := m.receipt(r.id); ok {
		return m.finishDetach(ctx, r, func() (ledger.Attachments, error) { return receipt.Attachments, nil })
	}
	targets, err := m.matchingTargets(ctx, req)
	if err != nil {
		return api.Result{}, err
	}
	// An attach in progress has not been acknowledged, so it counts as coming after this detach.
	chosen, err := choose(req, m.attachments().Of(targets...).Except(m.isBeingAttached))
	if err != nil {
		return api.Result{}, err
	}
	if req.DryRun {
		return m.planDetach(chosen, req.Force)
	}
	return m.finishDetach(ctx, r, func() (ledger.Attachments, error) { return m.recordDetach(r, chosen, killGrace(req.Force, req.Grace)) })
}

func (m *Manager) isBeingAttached(a ledger.Attachment) bool {
	return (a.Phase == ledger.Reserving || a.Phase == ledger.Granting && m.deps.Reconciler.Requests.IsInFlight(a)) && !a.IsMoveDestination()
}

// killGrace returns the grace period of a forced request, or nil.
func killGrace(force bool, grace *api.Duration) *api.Duration {
	if force {
		return grace
	}
	return nil
}

// checkUnheld fails with [api.ErrBusy] if a process holds one of the GPUs.
func (m *Manager) checkUnheld(list ledger.Attachments) error {
	holders, err := m.deps.Reconciler.Observer.Holders(list.In(ledger.Attached, ledger.Revoking))
	if len(holders) > 0 {
		return m.busy(holders, "nothing was detached")
	}
	return err
}

// planDetach is a dry run of a detach.
func (m *Manager) planDetach(chosen ledger.Attachments, force bool) (api.Result, error) {
	if !force {
		if err := m.checkUnheld(chosen); err != nil {
			return api.Result{}, err
		}
	}
	return m.plan(chosen, nil), nil
}

// recordDetach moves attachments to Revoking, in memory, and returns those that the detach waits for.
// force is the grace period for holders, or nil if a holder refuses the detach.
func (m *Manager) recordDetach(r request, chosen ledger.Attachments, force *api.Duration) (recorded ledger.Attachments, err error) {
	if force == nil {
		if err := m.checkUnheld(chosen); err != nil {
			return nil, err
		}
	}
	err = m.deps.Ledger.TryUpdate(func(s *ledger.State) error {
		s.Abort(chosen, m.deps.Uptime())
		if err := takeFromMoves(s, chosen, r); err != nil {
			return err
		}
		s.Transition(ledger.OnRevoke, chosen, func(a *ledger.Attachment) { a.Revocation = detachRevocation(*a, r, force) })
		if recorded = s.Attachments.Where(chosen.Has).ForReceipt(); !r.isInternal() {
			s.AddReceipt(r.id, r.digest, recorded)
		}
		return nil
	})
	return recorded, err
}

// detachRevocation returns how a detach revokes an attachment. It can only speed up a revocation that has already begun.
func detachRevocation(a ledger.Attachment, r request, force *api.Duration) ledger.Revocation {
	how := a.Revocation
	if a.Phase == ledger.Attached {
		how = ledger.Revocation{Reason: ledger.Detached, Request: r.id, OnBusy: ledger.Refuse}
	}
	if force != nil {
		how = how.KillWithin(*force)
	}
	return how
}

// takeFromMoves lets a detach win over the moves of its GPUs, unless a GPU has already reached a container that the detach leaves alone.
func takeFromMoves(s *ledger.State, chosen ledger.Attachments, r request) error {
	// The move may even have finished since the GPU was chosen, so a is the attachment as it was then.
	// If a is a destination, its own source does not count: that source gets the GPU back.
	elsewhere := s.Attachments.In(ledger.Granting, ledger.Attached, ledger.Revoking).Except(chosen.Has)
	if moved := chosen.Where(func(a ledger.Attachment) bool {
		return a.OwnsGPU() && elsewhere.Any(func(b ledger.Attachment) bool {
			return b.DeviceID == a.DeviceID && b.SlavePod == a.SlavePod && a.From != b.ID
		})
	}); len(moved) > 0 {
		return api.Errorf(api.ErrUnavailable, "%v is being moved: see `gpuhotplugctl list`, then retry", moved)
	}
	sources := s.Attachments.Where(chosen.Has).Where(ledger.Attachment.IsMoveSource)
	s.Abort(s.Attachments.Where(func(a ledger.Attachment) bool { return sources.Has(ledger.Attachment{ID: a.From}) }), 0)
	s.Edit(sources, func(a *ledger.Attachment) { a.Revocation.Reason, a.Revocation.Request = ledger.Detached, r.id })
	return nil
}

// finishDetach calls record, and then waits for the outcome of the attachments that it returns.
func (m *Manager) finishDetach(ctx context.Context, r request, record func() (ledger.Attachments, error)) (api.Result, error) {
	work, done := context.WithoutCancel(ctx), m.deps.Reconciler.Requests.Begin(r.id)
	defer func() { done() }()
	list, err := record()
	if err != nil {
		return api.Result{}, err
	}
	var warnings reconcile.Result
	for {
		cleared, clearErr := m.deps.Reconciler.ClearHolders(work, list)
		warnings = warnings.Merge(reconcile.Result{Warnings: cleared.Warnings})
		if !m.current(list).Any(func(a ledger.Attachment) bool { return isBeingKilled(a, cleared.Holders) }) {
			released, releaseErr := m.release(work, list)
			if err := m.detachOutcome(r, list, cleared.Holders, errors.Join(clearErr, releaseErr)); err != nil {
				return api.Result{}, err
			}
			// The destination of an aborted move never had its GPU, which goes back to the source.
			return m.answer(list.Except(ledger.Attachment.IsMoveDestination), warnings.Merge(released).Warnings), nil
		}
		done() // meanwhile the reconciler releases the GPUs that have no holders
		if !pause(ctx) {
			return api.Result{}, errors.Join(api.Errorf(api.ErrUnavailable, "the holders are being ended, and the detach finishes by itself"), m.deps.Ledger.Sync())
		}
		done = m.deps.Reconciler.Requests.Begin(r.id)
	}
}

// isBeingKilled reports whether a's GPU has a holder that was signalled, and may still exit.
func isBeingKilled(a ledger.Attachment, holders []api.Process) bool {
	// Only the phase Revoking has a deadline for the kill. If a released GPU has a holder, that process belongs to another attachment.
	return a.Phase == ledger.Revoking && a.Revocation.OnBusy == ledger.Kill && !a.KillTimedOut() &&
		slices.ContainsFunc(reconcile.HoldersOf(holders, a), reconcile.CanSignal)
}

// detachOutcome writes the ledger, and returns nil if the scheduler has all the GPUs back. failure is why the steps failed, if they did.
func (m *Manager) detachOutcome(r request, list ledger.Attachments, holders []api.Process, failure error) error {
	left := m.current(list)
	kept := left.In(ledger.Attached)
	if len(kept) > 0 { // the request may have joined an earlier detach, and then still has its receipt
		m.deps.Ledger.Update(func(s *ledger.State) { s.ForgetReceipt(r.id) })
	}
	if len(list) == 0 && r.isInternal() { // nothing has changed
		return nil
	}
	if err := m.deps.Ledger.Sync(); err != nil && len(kept) == 0 {
		return errors.Join(fmt.Errorf("the detach goes through, but could not be recorded, so a restart of the daemon may undo it: %w", err), failure)
	}
	failure = cmp.Or(failure, api.Errorf(api.ErrUnavailable, "the rest of its gang is still held: see `gpuhotplugctl list`"))
	switch holders = reconcile.HoldersOf(holders, left...); {
	case len(left) == 0:
		return nil
	case len(kept) > 0:
		return m.busy(holders, "%v stays attached", kept)
	case len(holders) > 0:
		return stillHeld(holders)
	case len(left.In(ledger.Revoking)) > 0:
		return fmt.Errorf("the detach is on record and finishes by itself, but %v has not been taken back yet: %w", left, failure)
	}
	return api.Errorf(api.ErrUnavailable, "access to %v is revoked, and the detach finishes by itself, but the scheduler does not have it back yet: %w", left, failure)
}
