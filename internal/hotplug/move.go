package hotplug

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/quota"
	"github.com/gpuhotplug/gpuhotplug/internal/reconcile"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Move gives GPUs to another container while their slave pods stay: all that were asked for, or none.
// Once it is recorded it goes on when ctx ends, and is finished or undone.
func (m *Manager) Move(ctx context.Context, req api.MoveRequest) (api.Result, error) {
	req.From.Namespace, req.To.Namespace = cmp.Or(req.From.Namespace, defaultNamespace), cmp.Or(req.To.Namespace, defaultNamespace)
	req.Grace = cmp.Or(req.Grace, new(api.Duration(defaultGrace)))
	if err := validateMove(req); err != nil {
		return api.Result{}, err
	}
	r, end, err := m.begin(ctx, api.MethodMove, req.RequestID, req)
	if err != nil {
		return api.Result{}, err
	}
	defer end()
	defer m.deps.Reconciler.Requests.Begin(r.id)()
	if receipt, ok := m.receipt(r.id); ok {
		return m.finishMove(ctx, r, receipt.Attachments)
	}
	sources, to, pod, err := m.chooseMove(ctx, detachParams(req), req.To)
	if err != nil {
		return api.Result{}, err
	}
	if first := sources[0]; first.Target.Namespace != to.Namespace {
		defer m.deps.Quota.Release(r.id)
		room := quota.Request{ID: r.id, Target: to, Pod: pod, Count: len(sources), Resource: first.Resource, Source: api.SourceSocket}
		if err := m.deps.Quota.Acquire(ctx, room); err != nil {
			return api.Result{}, fmt.Errorf("nothing was moved: %w", err)
		}
	}
	destinations, err := m.recordMove(r, sources, to, pod, killGrace(req.Force, req.Grace))
	if err != nil {
		return api.Result{}, err
	}
	return m.finishMove(ctx, r, destinations)
}

// detachParams returns the half of a move that is like a detach.
func detachParams(req api.MoveRequest) api.DetachRequest {
	from := req.From
	return api.DetachRequest{
		Namespace: from.Namespace, Pod: from.Pod, Container: from.Container, PodUID: from.PodUID,
		GPUs: req.GPUs, Force: req.Force, Grace: req.Grace, RequestID: req.RequestID,
	}
}

// chooseMove finds both ends, and checks that the GPUs have somewhere to go before any is revoked.
func (m *Manager) chooseMove(ctx context.Context, from api.DetachRequest, ref api.ContainerRef) (sources ledger.Attachments, to target.Target, pod target.Pod, err error) {
	if to, pod, err = m.resolve(ctx, target.Target{Namespace: ref.Namespace, Pod: ref.Pod, PodUID: ref.PodUID, Container: ref.Container}); err != nil {
		return nil, to, pod, err
	}
	targets, err := m.matchingTargets(ctx, from)
	if err != nil {
		return nil, to, pod, err
	}
	if targets = slices.DeleteFunc(targets, func(t target.Target) bool { return t == to }); len(targets) == 0 && from.Namespace == to.Namespace && from.Pod == to.Pod {
		return nil, to, pod, invalid("no other container of the pod has a GPU to move to %v: name two different containers", to)
	}
	if _, _, err := m.deps.Reconciler.Check(ctx, to, nil); err != nil {
		return nil, to, pod, err
	}
	for _, t := range append(slices.Clone(targets), to) {
		if err := m.finishPendingAttaches(ctx, t); err != nil {
			return nil, to, pod, err
		}
	}
	switch sources, err = choose(from, m.attachments().Of(targets...).In(ledger.Attached)); {
	case err != nil:
	case len(sources) == 0:
		err = api.Errorf(api.ErrNotFound, "pod %s/%s has no hot-plugged GPU to move: see `gpuhotplugctl list`", from.Namespace, from.Pod)
	case !sources.All(ledger.Attachment.IsReserved):
		err = api.Errorf(api.ErrUnavailable, "one of %v has lost its slave pod: retry once it is reserved again", sources)
	}
	return sources, to, pod, err
}

// recordMove writes the move to the ledger and returns its destinations, unless a GPU has a holder that will not be killed.
func (m *Manager) recordMove(r request, sources ledger.Attachments, to target.Target, pod target.Pod, force *api.Duration) (ledger.Attachments, error) {
	holders, err := m.deps.Reconciler.Observer.Holders(sources)
	if err != nil {
		return nil, err
	}
	how := ledger.Revocation{Reason: ledger.Moving, Request: r.id, OnBusy: ledger.Refuse}
	if force != nil {
		how.OnBusy, how.Grace, holders = ledger.Kill, *force, slices.DeleteFunc(holders, reconcile.CanSignal)
	}
	if len(holders) > 0 {
		return nil, m.busy(holders, "nothing was moved")
	}
	destinations := slices.Clone(sources)
	for i := range destinations {
		a := &destinations[i]
		a.From, a.ID, a.Request, a.Target, a.Labels = a.ID, ledger.NewID(), r.id, to, pod.Labels
		a.SlavePod, a.AttachedAt, a.Waiting = "", time.Time{}, ""
	}
	return destinations, m.deps.Ledger.Commit(func(s *ledger.State) error {
		if len(s.Attachments.Unchanged(sources)) < len(sources) {
			return reconcile.ErrInterrupted
		}
		s.Transition(ledger.OnRevoke, sources, func(a *ledger.Attachment) { a.Revocation = how })
		s.AddReceipt(r.id, r.digest, s.Transition(ledger.OnAdmit, destinations, func(a *ledger.Attachment) {
			source := s.Attachments.Where(ledger.Attachments{*a}.HasDestinationOf)[0] // its lease may have been renewed since it was chosen
			a.Lease, a.Terms = source.Lease, source.Terms.ForOperator()
		}))
		return nil
	})
}

// finishMove clears the sources of holders, grants the destinations, and then cleans up after whichever side has lost the GPUs.
func (m *Manager) finishMove(ctx context.Context, r request, destinations ledger.Attachments) (api.Result, error) {
	reconciler, work, to := m.deps.Reconciler, context.WithoutCancel(ctx), destinations[0].Target
	sources := m.attachments().Where(destinations.HasDestinationOf)
	var cleared, total reconcile.Result
	var cause error
	for unfinished := true; unfinished; {
		var granted reconcile.Result
		cleared, cause = reconciler.ClearHolders(work, sources)
		if len(m.current(sources).In(ledger.Revoking)) > 0 && len(cleared.Holders) == 0 && cause != nil {
			m.deps.Ledger.Update(func(s *ledger.State) { s.Abort(destinations, m.deps.Uptime()) })
			break
		}
		granted, cause = reconciler.Grant(work, to, m.current(destinations).In(ledger.Reserving, ledger.Granting))
		total = total.Merge(cleared).Merge(granted)
		if unfinished = len(m.current(destinations).In(ledger.Reserving)) > 0; unfinished && !pause(ctx) {
			return api.Result{}, api.Errorf(api.ErrUnavailable, "the holders are being ended, and the move finishes by itself, unless the daemon stops: then it is undone")
		}
	}
	aborted := m.wasAborted(r.id, destinations)
	if aborted {
		m.undo(work, to, destinations)
	}
	// What fails from here on is retried and reported in the background.
	_, _ = reconciler.ClearHolders(work, sources)
	released, _ := m.release(work, sources)
	if !aborted {
		return m.answer(destinations, total.Merge(released).Warnings), nil
	}
	_ = m.deps.Ledger.Sync()
	// The Event leaves out the cause, which may name the other pod's processes.
	m.deps.Events.Warning(to, "GPUAttachFailed", "a move of %v to the container was called off", destinations)
	if len(cleared.Holders) > 0 {
		return api.Result{}, m.busy(cleared.Holders, "nothing was moved")
	}
	cause = cmp.Or(cause, reconcile.ErrInterrupted)
	return api.Result{}, api.Errorf(api.AsError(cause).Kind, "nothing was moved: %w", cause)
}
