package hotplug

import (
	"cmp"
	"context"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/allocate"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Scale attaches or detaches until a container has a number of hot-plugged GPUs.
func (m *Manager) Scale(ctx context.Context, req api.ScaleRequest) (api.Result, error) {
	req.Namespace, req.Grace = cmp.Or(req.Namespace, defaultNamespace), cmp.Or(req.Grace, new(api.Duration(defaultGrace)))
	if err := validateScale(req); err != nil {
		return api.Result{}, err
	}
	r, end, err := m.begin(ctx, api.MethodScale, req.RequestID, req)
	if err != nil {
		return api.Result{}, err
	}
	defer end()
	if receipt, ok := m.receipt(r.id); ok && !receipt.Attachments.Any(func(a ledger.Attachment) bool { return a.Request == r.id }) { // the first try scaled down
		return m.finishDetach(ctx, r, func() (ledger.Attachments, error) { return receipt.Attachments, nil })
	}
	if result, done := m.resumeAttach(ctx, r.id); done {
		return result, nil
	}
	want, err := m.newRequest(ctx, r, attachParams(req))
	if err != nil {
		return api.Result{}, err
	}
	t := want.Target
	want.Total, want.Missing = *req.Count, func(all ledger.Attachments) int { return *req.Count - len(counted(all, t, req.Resource)) }
	surplus := func() (ledger.Attachments, error) {
		all := m.attachments()
		return m.surplus(counted(all, t, req.Resource), -want.Missing(all))
	}
	if req.DryRun {
		if want.Count = want.Missing(m.attachments()); want.Count > 0 {
			return m.dryRun(ctx, want)
		}
		chosen, err := surplus()
		if err != nil {
			return api.Result{}, err
		}
		return m.planDetach(chosen, req.Force)
	}

	m.deps.Allocator.CancelScales(t, *req.Count)
	if result, err := m.attachMissing(ctx, want); err != nil || len(result.Attachments) > 0 {
		return result, err
	}
	return m.detachSurplus(ctx, r, t, surplus, killGrace(req.Force, req.Grace))
}

// attachMissing attaches the GPUs that a container lacks for a total. The result is empty if it lacks none.
func (m *Manager) attachMissing(ctx context.Context, want allocate.Request) (api.Result, error) {
	bounded, cancel := withWait(ctx, api.Duration(want.Wait))
	defer cancel()
	for {
		if err := m.finishPendingAttaches(bounded, want.Target); err != nil {
			return api.Result{}, err
		}
		if want.Count = want.Missing(m.attachments()); want.Count <= 0 {
			return api.Result{}, nil
		}
		m.deps.Allocator.Prefetch(ctx)
		// An empty result means that another request is attaching the missing GPUs. That may still fail.
		if result, err := m.attach(ctx, want); err != nil || len(result.Attachments) > 0 {
			return result, err
		}
	}
}

func attachParams(req api.ScaleRequest) api.AttachRequest {
	return api.AttachRequest{
		Namespace: req.Namespace, Pod: req.Pod, Container: req.Container, PodUID: req.PodUID, Resource: req.Resource, DryRun: req.DryRun,
		DeviceClass: req.DeviceClass, Gang: req.Gang, Wait: req.Wait, TTL: req.TTL, Idle: req.Idle, IdlePolicy: req.IdlePolicy, RequestID: req.RequestID,
	}
}

// counted returns what a scale counts: the GPUs that a container has or is about to get, of one resource or of all.
func counted(all ledger.Attachments, t target.Target, resource string) ledger.Attachments {
	return all.Of(t).In(ledger.Reserving, ledger.Granting, ledger.Attached).Where(func(a ledger.Attachment) bool {
		return resource == "" || a.Resource == resource
	})
}

// detachSurplus detaches those of a pod's attachments that pick returns.
func (m *Manager) detachSurplus(ctx context.Context, r request, t target.Target, pick func() (ledger.Attachments, error), force *api.Duration) (api.Result, error) {
	return m.finishDetach(ctx, r, func() (ledger.Attachments, error) {
		unlock, err := m.surpluses.Lock(ctx, t.WholePod())
		if err != nil {
			return nil, err
		}
		defer unlock()
		chosen, err := pick()
		if err != nil || len(chosen) == 0 {
			return nil, err
		}
		return m.recordDetach(r, chosen, force)
	})
}
