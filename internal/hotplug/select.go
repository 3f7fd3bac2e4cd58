package hotplug

import (
	"context"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reconcile"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// This file chooses the attachments that a request takes GPUs from.

// matchingTargets returns the containers that a detach may concern. It goes by the ledger, so it works without the API server.
func (m *Manager) matchingTargets(ctx context.Context, req api.DetachRequest) ([]target.Target, error) {
	targets, err := m.deps.Reconciler.Targets(ctx)
	if err != nil {
		return nil, err
	}
	byID := m.attachments().Where(func(a ledger.Attachment) bool { return slices.Contains(req.IDs, a.ID) }).Targets()
	targets = slices.DeleteFunc(targets, func(t target.Target) bool {
		named := req.All || slices.Contains(byID, t) || t.Namespace == req.Namespace && t.Pod == req.Pod
		return !named || req.Container != "" && req.Container != t.Container || req.PodUID != "" && req.PodUID != t.PodUID
	})
	if len(targets) == 0 && req.Pod != "" {
		// Having nothing to detach is a success, but only for a pod that exists.
		_, err = m.findPod(ctx, target.Target{Namespace: req.Namespace, Pod: req.Pod, PodUID: req.PodUID, Container: req.Container})
		return nil, err
	}
	return targets, m.deps.Reconciler.AdoptOrphans(context.WithoutCancel(ctx), targets...)
}

// choose returns those of the candidates that a detach names.
func choose(req api.DetachRequest, candidates ledger.Attachments) (ledger.Attachments, error) {
	if req.IDs == nil && req.GPUs == nil {
		return candidates, nil
	}
	var chosen ledger.Attachments
	for _, id := range req.IDs {
		if !candidates.Has(ledger.Attachment{ID: id}) {
			return nil, api.Errorf(api.ErrNotFound, "there is no attachment %.80q: see `gpuhotplugctl list`", id)
		}
		chosen = append(chosen, ledger.Attachment{ID: id})
	}
	for _, text := range req.GPUs {
		matches, err := device.ParseSelector(text)
		if err != nil {
			return nil, err
		}
		named := candidates.Where(func(a ledger.Attachment) bool { return matches(a.GPU.GPU) })
		if len(named) == 0 {
			return nil, api.Errorf(api.ErrNotFound, "GPU %q is not hot-plugged into pod %s/%s, and a GPU that a pod was started with cannot be detached: "+
				"see `gpuhotplugctl list %[2]s/%[3]s`", text, req.Namespace, req.Pod)
		}
		if len(named.UUIDs()) > 1 {
			return nil, invalid("%q fits several GPUs (%v): give more of the UUID", text, named)
		}
		chosen = append(chosen, named...)
	}
	chosen = candidates.Where(chosen.Has)
	for _, a := range chosen.Where(func(a ledger.Attachment) bool { return a.Gang != "" }) {
		gang := candidates.Where(func(b ledger.Attachment) bool {
			return b.Gang == a.Gang && (b.Phase == ledger.Attached || b.IsMoveSource())
		})
		if !gang.All(chosen.Has) {
			return nil, invalid("%s is part of a gang, which leaves as a whole: name all of %v, or no GPU at all", a.GPU.UUID, gang)
		}
	}
	return chosen, nil
}

// surplus chooses n attachments to give up: only whole gangs, as few as possible that a process holds, and otherwise the newest.
func (m *Manager) surplus(candidates ledger.Attachments, n int) (ledger.Attachments, error) {
	if candidates = candidates.In(ledger.Attached); n <= 0 {
		return nil, nil
	}
	if n > len(candidates) {
		return nil, api.Errorf(api.ErrUnavailable, "GPUs are being attached or moved into the container: retry once that is done")
	}
	holders, err := m.deps.Reconciler.Observer.Holders(candidates)
	if err != nil {
		return nil, err
	}
	type choice struct {
		list ledger.Attachments
		held int
	}
	best := map[int]choice{0: {}} // by size
	for _, gang := range slices.Backward(candidates.ByGang()) {
		held := len(gang.Where(func(a ledger.Attachment) bool {
			// Of several replicas of a GPU, only the last to be detached takes it from its holders.
			oldest := candidates.Where(func(b ledger.Attachment) bool { return b.GPU.UUID == a.GPU.UUID })[0]
			return oldest.ID == a.ID && len(reconcile.HoldersOf(holders, a)) > 0
		}))
		for size := n; size >= len(gang); size-- {
			rest, possible := best[size-len(gang)]
			if known, found := best[size]; possible && (!found || rest.held+held < known.held) {
				best[size] = choice{slices.Concat(rest.list, gang), rest.held + held}
			}
		}
	}
	if _, found := best[n]; !found {
		return nil, invalid("giving up %d of the container's GPUs would split a gang, which leaves as a whole: choose another count", n)
	}
	return candidates.Where(best[n].list.Has), nil
}
