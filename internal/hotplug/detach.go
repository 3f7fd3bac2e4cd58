package hotplug

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Detach takes hot-plugged GPUs back, and returns once the scheduler has them.
// Once it is on record it goes on by itself, whether ctx ends or it returns an error that says so.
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

	d := &detach{Manager: m, request: r, params: req}
	if d.receipt, d.recorded = m.receipt(r); d.recorded {
		d.targets = m.onRecord(d.receipt).targets()
	} else if d.targets, err = m.scope(ctx, req); err != nil {
		return api.Result{}, err
	}
	for {
		// The containers are not locked during a grace period, so that a reclaim or a restart is not held up.
		err := m.withContainers(ctx, d.targets, func() error { return d.round(context.WithoutCancel(ctx)) })
		if err != nil {
			return api.Result{}, err
		}
		if !d.waiting {
			return m.answer(d.receipt, d.warnings), nil
		}
		nudge(m.kick)
		select {
		case <-ctx.Done():
			return api.Result{}, api.Errorf(api.ErrUnavailable, "access is revoked and the holders are being ended: the detach finishes by itself")
		case <-time.After(holderPoll):
		}
	}
}

// detach is one call of Detach.
type detach struct {
	*Manager
	request request
	params  api.DetachRequest
	targets []target.Target

	recorded bool
	receipt  ledger.Receipt
	warnings []api.Warning
	// waiting says that holders are being ended.
	waiting bool
}

// round takes the detach as far as it can go now. Its containers are locked.
func (d *detach) round(ctx context.Context) error {
	if !d.recorded {
		if err := d.record(ctx); err != nil {
			return err
		}
	}
	var holders []api.Process
	var failure error
	for _, t := range d.onRecord(d.receipt).targets() {
		p := d.newPass(t)
		p.converge(ctx)
		holders, failure, d.warnings = append(holders, p.holders...), cmp.Or(failure, p.err), union(d.warnings, p.warnings)
	}

	left := d.onRecord(d.receipt)
	holders = where(holders, func(h api.Process) bool {
		return slices.ContainsFunc(left, func(a ledger.Attachment) bool { return a.GPU.UUID == h.GPU })
	})
	d.waiting = slices.ContainsFunc(left, func(a ledger.Attachment) bool {
		return a.Leave.OnBusy == ledger.Kill && !outlived(a) && slices.ContainsFunc(holdersOf(a, holders), isOwn)
	})
	switch kept := where(left, inPhase(ledger.Attached)); {
	case len(left) == 0 || d.waiting:
		return nil
	case len(kept) > 0:
		return d.busy(holders, "%v stays attached", kept)
	case len(holders) > 0:
		return stuck(holders)
	case slices.ContainsFunc(left, inPhase(ledger.Revoking)):
		return api.Errorf(api.AsError(cmp.Or(failure, errUnfinished)).Kind, "the detach is on record and finishes by itself, but %v has not been taken back yet: %w", left, cmp.Or(failure, errUnfinished))
	}
	return api.Errorf(api.ErrUnavailable, "access to %v is revoked, and the detach finishes by itself, but the scheduler does not have it back yet: %w", left, cmp.Or(failure, errUnfinished))
}

var errUnfinished = api.Errorf(api.ErrUnavailable, "the rest of its gang is still held: see `gpuhotplugctl list`")

// record writes the intent, unless a GPU is busy and force was not given.
func (d *detach) record(ctx context.Context) error {
	for _, t := range d.targets {
		if err := d.settle(ctx, t); err != nil {
			return err
		}
	}
	chosen, err := choose(d.params, where(d.all(), func(a ledger.Attachment) bool { return slices.Contains(d.targets, a.Target) }))
	if err != nil {
		return err
	}
	if !d.params.Force {
		if err := d.refuseBusy(where(chosen, inPhase(ledger.Attached, ledger.Revoking))); err != nil {
			return err
		}
	}
	err = d.parts.Ledger.Update(func(s *ledger.State) {
		chosen.edit(d.leave)(s)
		addReceipt(s, d.request, chosen)
		d.receipt = s.Receipts[len(s.Receipts)-1]
	})
	d.recorded = err == nil
	return err
}

// leave turns an attachment round. One that is already leaving can only be hurried.
func (d *detach) leave(a *ledger.Attachment) {
	if a.Phase == ledger.Attached {
		a.Phase, a.Leave = ledger.Revoking, ledger.Leave{Reason: ledger.Detached, Request: d.request.id, OnBusy: ledger.Refuse}
	}
	if !d.params.Force || a.Phase != ledger.Revoking {
		return
	}
	grace := *d.params.Grace
	if a.Leave.OnBusy != ledger.Kill || time.Until(a.Leave.KillAt) > time.Duration(grace) {
		a.Leave.OnBusy, a.Leave.Grace, a.Leave.KillAt = ledger.Kill, grace, time.Time{}
	}
}

func (d *detach) refuseBusy(chosen attachments) error {
	var holders []api.Process
	for _, t := range chosen.targets() {
		p := d.newPass(t)
		sought, err := p.seek(where(p.mine(), chosen.has))
		if err != nil {
			return err
		}
		found, err := p.findHolders(sought)
		if err != nil {
			return err
		}
		holders = append(holders, found...)
	}
	if len(holders) > 0 {
		return d.busy(holders, "nothing was detached")
	}
	return nil
}
