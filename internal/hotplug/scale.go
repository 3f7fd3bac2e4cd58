package hotplug

import (
	"cmp"
	"context"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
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

	down := &detach{Manager: m, request: r, params: api.DetachRequest{Force: req.Force, Grace: req.Grace}}
	if result, done, err := m.resumeAttach(ctx, r); err != nil {
		return result, err
	} else if done {
		if down.resume() && down.receipt.Attachments[0].Request != r.id {
			return down.run(ctx)
		}
		return result, nil
	}

	up := &order{Manager: m, request: r, params: upward(req), total: *req.Count}
	up.terms = termsOf(up.params)
	t, _, err := m.resolve(ctx, up.params)
	if err != nil {
		return api.Result{}, err
	}
	counted := func() attachments { return m.counted(t, req.Resource) }
	up.lacking = func() int { return *req.Count - len(counted()) }
	down.targets = []target.Target{t}
	down.pick = func(attachments) (attachments, error) { return m.surplus(counted(), -up.lacking()) }
	if !req.DryRun {
		m.overtake(t, *req.Count)
		if err := m.withContainers(ctx, down.targets, func() error { return m.settle(context.WithoutCancel(ctx), t) }); err != nil {
			return api.Result{}, err
		}
	}
	switch lacking := up.lacking(); {
	case lacking > 0:
		up.params.Count = &lacking
		return up.obtain(ctx)
	case lacking == 0:
		return api.Result{}, nil
	case req.DryRun:
		return down.rehearse(ctx)
	}
	return down.run(ctx)
}

func upward(req api.ScaleRequest) api.AttachRequest {
	return api.AttachRequest{
		Namespace: req.Namespace, Pod: req.Pod, Container: req.Container, PodUID: req.PodUID, Resource: req.Resource, DryRun: req.DryRun,
		Gang: req.Gang, Wait: req.Wait, TTL: req.TTL, Idle: req.Idle, IdlePolicy: req.IdlePolicy, RequestID: req.RequestID,
	}
}

// counted returns what a scale counts: the GPUs that a container has or is about to get, of one resource or of all.
func (m *Manager) counted(t target.Target, resource string) attachments {
	return where(m.within([]target.Target{t}, ledger.Reserving, ledger.Granting, ledger.Attached), func(a ledger.Attachment) bool {
		return resource == "" || a.Resource == resource
	})
}

// overtake ends the waiting scales of a container that want another count, which would later undo this one.
func (m *Manager) overtake(t target.Target, count int) {
	waiters, _ := m.queue.view()
	for _, w := range waiters {
		if w.target == t && !w.annotated && w.total != 0 && w.total != count {
			w.overtake(api.Errorf(api.ErrInsufficient, "the request has left the queue, since a later scale asked for %s: ask again if that was wrong", counted(count, "GPU")))
		}
	}
}

// surplus chooses n of a locked container's attachments to give up: whole gangs only,
// as few as possible that a process holds, and otherwise the newest.
func (m *Manager) surplus(candidates attachments, n int) (attachments, error) {
	if candidates = where(candidates, inPhase(ledger.Attached)); n <= 0 {
		return nil, nil
	}
	if n > len(candidates) {
		return nil, api.Errorf(api.ErrUnavailable, "GPUs are being moved into the container: retry once that is done")
	}
	holders, err := m.holdersAcross(candidates)
	if err != nil {
		return nil, err
	}
	type choice struct {
		list attachments
		held int
	}
	best := map[int]choice{0: {}} // by size
	for _, unit := range slices.Backward(candidates.units()) {
		held := len(where(unit, func(a ledger.Attachment) bool {
			// Of several replicas of a GPU, only the last to leave takes it from its holders.
			oldest := where(candidates, func(b ledger.Attachment) bool { return b.GPU.UUID == a.GPU.UUID })[0]
			return oldest.ID == a.ID && len(holdersOf(a, holders)) > 0
		}))
		for size := n; size >= len(unit); size-- {
			rest, possible := best[size-len(unit)]
			if known, found := best[size]; possible && (!found || rest.held+held < known.held) {
				best[size] = choice{slices.Concat(rest.list, unit), rest.held + held}
			}
		}
	}
	if _, found := best[n]; !found {
		return nil, invalid("giving up %s would split a gang, which leaves as a whole: choose another count", counted(n, "GPU"))
	}
	return where(candidates, best[n].list.has), nil
}
