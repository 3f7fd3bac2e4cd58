package hotplug

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/allocate"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reconcile"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Attach gives a running container more GPUs: all that were asked for, or none.
// Once the request is admitted it goes on when ctx ends, and is finished or undone.
func (m *Manager) Attach(ctx context.Context, req api.AttachRequest) (api.Result, error) {
	if req.Namespace = cmp.Or(req.Namespace, defaultNamespace); req.GPUs == nil {
		req.Count = cmp.Or(req.Count, new(1))
	}
	if err := validateAttach(req); err != nil {
		return api.Result{}, err
	}
	var r request
	if !req.DryRun {
		var end func()
		var err error
		if r, end, err = m.begin(ctx, api.MethodAttach, req.RequestID, req); err != nil {
			return api.Result{}, err
		}
		defer end()
		if result, done := m.resumeAttach(ctx, r.id); done {
			return result, nil
		}
		m.deps.Allocator.Prefetch(ctx)
	}
	want, err := m.newRequest(ctx, r, req)
	switch {
	case err != nil:
		return api.Result{}, err
	case req.DryRun:
		return m.dryRun(ctx, want)
	}
	return m.attach(ctx, want)
}

// newRequest finds the container of an attach, and returns what the allocator needs.
func (m *Manager) newRequest(ctx context.Context, r request, req api.AttachRequest) (allocate.Request, error) {
	want := allocate.Request{
		ID: r.id, Digest: r.digest, GPUs: req.GPUs, Resource: req.Resource, DeviceClass: req.DeviceClass, Gang: req.Gang,
		Arrived: m.deps.Uptime(), Wait: time.Duration(req.Wait),
	}
	if req.Count != nil {
		want.Count = *req.Count
	}
	if req.TTL != nil {
		want.Terms.TTL = *req.TTL
	}
	if req.Idle != nil {
		want.Terms.Idle, want.Terms.IdlePolicy = *req.Idle, cmp.Or(req.IdlePolicy, api.IdleUnheld)
	}
	ctx, cancel := withWait(ctx, req.Wait)
	defer cancel()
	t, pod, err := m.resolve(ctx, target.Target{Namespace: req.Namespace, Pod: req.Pod, PodUID: req.PodUID, Container: req.Container})
	want.Target, want.Pod = t, pod
	return want, err
}

// resumeAttach answers a retry. A crash may have left the first try unfinished. If that try is undone, done is false.
func (m *Manager) resumeAttach(ctx context.Context, id string) (result api.Result, done bool) {
	receipt, _ := m.receipt(id)
	if unfinished := m.current(receipt.Attachments).In(ledger.Granting); len(unfinished) > 0 {
		defer m.deps.Reconciler.Requests.Begin(id)()
		ctx = context.WithoutCancel(ctx)
		if _, err := m.deps.Reconciler.Grant(ctx, unfinished[0].Target, unfinished); err != nil {
			m.undo(ctx, unfinished[0].Target, unfinished)
		}
	}
	receipt, done = m.receipt(id)
	return m.answer(receipt.Attachments, nil), done
}

// attach serves a request for more GPUs, which may first wait in the queue. The result is empty if nothing was missing.
func (m *Manager) attach(ctx context.Context, want allocate.Request) (result api.Result, err error) {
	ctx, ticket, leave, err := m.deps.Allocator.Enqueue(ctx, want)
	defer func() { m.reportFailure(want, ticket, err) }()
	if err != nil {
		return result, err
	}
	defer func() { leave(err) }()
	if !want.Waits() {
		if result, err = m.tryAttach(ctx, want, ticket); err == nil {
			return result, nil
		}
		if err := ticket.WaitForPreemption(ctx, err); err != nil {
			return result, err
		}
	}
	watch, err := m.watchTarget(ctx, want.Target)
	if err != nil {
		return result, err
	}
	for result, err = m.tryAttach(ctx, want, ticket); err != nil; {
		if err := ticket.Wait(ctx, err, watch.check); err != nil {
			return api.Result{}, err
		}
		if _, _, err = m.resolve(ctx, want.Target); err == nil { // the pod may have started to terminate
			result, err = m.tryAttach(ctx, want, ticket)
		}
	}
	return result, nil
}

// tryAttach reserves and grants the GPUs now, or fails and leaves nothing behind.
func (m *Manager) tryAttach(ctx context.Context, want allocate.Request, ticket *allocate.Ticket) (api.Result, error) {
	r, t, admitted := m.deps.Reconciler, want.Target, false
	defer r.Requests.Begin(want.ID)()
	list, err := ticket.Allocate(ctx, func(ctx context.Context) error {
		admitted = true
		return r.Prepare(ctx, t)
	})
	if !admitted {
		return api.Result{}, err
	}
	var granted reconcile.Result
	if err == nil {
		granted, err = r.GrantReserved(context.WithoutCancel(ctx), t, list)
	}
	if err == nil && m.wasAborted(want.ID, list) {
		err = reconcile.ErrInterrupted
	}
	if err == nil {
		return m.answer(list, granted.Warnings), nil
	}
	if len(list) > 0 || ctx.Err() == nil { // after its deadline, a request that reserved nothing leaves the cleanup to the reconciler
		m.undo(context.WithoutCancel(ctx), t, list)
	}
	if errors.Is(err, api.ErrNotFound) { // the container has stopped, and may restart
		err = allocate.Stalled(err)
	}
	return api.Result{}, err
}

// wasAborted reports whether an attach or a move was aborted, which removes its receipt. A receipt can also just have expired.
func (m *Manager) wasAborted(id string, list ledger.Attachments) bool {
	_, hasReceipt := m.receipt(id)
	return !hasReceipt && len(m.current(list).In(ledger.Attached)) == 0
}

// undo takes back what an aborted attach or move has given. What fails here is retried and reported in the background.
func (m *Manager) undo(ctx context.Context, t target.Target, aborted ledger.Attachments) {
	_, _ = m.deps.Reconciler.ClearHolders(ctx, aborted)
	_, _ = m.deps.Reconciler.Release(ctx, t, aborted)
	if len(aborted) > 0 {
		_ = m.deps.Ledger.Sync() // otherwise a crash would finish a request that has been refused
	}
}

// reportFailure tells the pod's owner why nothing was attached. For an annotation, package selfservice does that.
func (m *Manager) reportFailure(want allocate.Request, ticket *allocate.Ticket, cause error) {
	switch {
	case cause == nil || want.Terms.Annotated:
	case errors.Is(cause, api.ErrInsufficient): // its message names other tenants' pods
		m.deps.Events.Warning(want.Target, "GPUAttachFailed", "nothing was attached: %s", ticket.PublicReason(cause))
	default:
		m.deps.Events.Warning(want.Target, "GPUAttachFailed", "nothing was attached: %s", advice.OneLine(cause))
	}
}

// dryRun makes the checks of an attach, and changes nothing.
func (m *Manager) dryRun(ctx context.Context, want allocate.Request) (api.Result, error) {
	inventory, driverErr := m.deps.Driver.Inventory()
	var control []device.File
	if i := slices.IndexFunc(inventory, func(gpu device.GPU) bool { return len(gpu.Control) > 0 }); i >= 0 {
		control = inventory[i].Control
	}
	_, warnings, err := m.deps.Reconciler.Check(ctx, want.Target, control)
	if err = errors.Join(err, driverErr); err != nil {
		return api.Result{}, err
	}
	planned, queueWarnings, err := m.deps.Allocator.DryRun(ctx, want)
	if err != nil {
		return api.Result{}, err
	}
	return m.plan(planned, append(warnings, queueWarnings...)), nil
}
