package allocate

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Allocate reserves all GPUs of the request or none, and returns their attachments, which are in the phase Granting.
// It returns none if the request has nothing missing any more. It calls prepare once the request is admitted.
// From then on only the request's deadline stops it.
func (t *Ticket) Allocate(ctx context.Context, prepare func(context.Context) error) (_ ledger.Attachments, err error) {
	admitted, err := t.admit(ctx)
	if err != nil || len(admitted.attachments) == 0 {
		return nil, err
	}
	a, list := t.allocator, admitted.attachments
	defer func() {
		// A request that will try again keeps its turn in the queue while its caller undoes the failed attempt.
		if next, worthWaiting := t.entry.stateAfter(err); worthWaiting && t.entry.waits {
			t.setState(next)
		} else {
			t.setState(served)
		}
	}()
	ctx, cancel := t.withTimeout(context.WithoutCancel(ctx))
	defer cancel()
	// The quota is acquired in parallel with the reservation, which saves time. It is acquired first if the reservation
	// could preempt a pod, hold every free GPU or take a placeholder, since a request over its quota must do none of those.
	// The reserver also waits for it before taking GPUs that are slow to release: see [reserve.Request.Confirm].
	acquired := sync.OnceValue(func() error { return t.acquireQuota(ctx, false) })
	go acquired() //nolint:errcheck // the later calls return the error
	if err = prepare(ctx); err == nil && (t.request.Pod.Priority.Preempts || t.entry.selective || len(a.deps.Placeholders.Names()) > 0) {
		err = acquired()
	}
	if err == nil {
		err = t.reserve(ctx, admitted, acquired)
	}
	if quotaErr := acquired(); err == nil || isOverQuota(quotaErr) {
		err = quotaErr
	}
	if err != nil {
		a.deps.Ledger.Update(func(s *ledger.State) { s.Abort(list, a.deps.Uptime()) })
		return nil, err
	}
	return list, nil
}

// admission is the outcome of a successful decision.
type admission struct {
	plan        plan
	attachments ledger.Attachments
}

// admit decides the request on fresh data, and waits out the reservations that the decision depends on.
func (t *Ticket) admit(ctx context.Context) (admission, error) {
	q := &t.allocator.queue
	for {
		t.applySettings()
		finished := q.finished.Load()
		node, err := t.observe(ctx)
		if err != nil {
			return admission{}, err
		}
		admitted, err := decideWithActivePods(ctx, t.allocator, node, t.tryAdmit)
		switch {
		case errors.Is(err, errInProgress):
			if err := t.allocator.awaitTurn(ctx, t.entry); err != nil {
				return admission{}, err
			}
		case err == nil || q.finished.Load() == finished: // otherwise the allocations may include slave pods that were released since
			return admitted, err
		}
	}
}

// decideWithActivePods calls decide, and after a refusal calls it again without the allocations of pods that have finished.
// Finding those takes the runtime and the API server, which a request that is admitted anyway is spared.
func decideWithActivePods[T any](ctx context.Context, a *Allocator, node snapshot, decide func(snapshot) (T, error)) (T, error) {
	result, err := decide(node)
	if _, refused := errors.AsType[*refusal](err); !refused {
		return result, err
	}
	if node.allocations, err = a.deps.Pods.Active(ctx, node.allocations); err != nil {
		return result, err
	}
	return decide(node)
}

// awaitTurn waits until no other reservation is in progress.
func (a *Allocator) awaitTurn(ctx context.Context, e entry) error {
	return async.Await(ctx, func(ctx context.Context) error {
		return a.queue.changed.Until(ctx, func() bool { return len(inProgress(a.queue.list(), e)) == 0 })
	})
}

// observe reads the node's devices. The first time, it also resolves the request's resource and selectors.
func (t *Ticket) observe(ctx context.Context) (node snapshot, err error) {
	if node, err = t.allocator.readDevices(ctx); err != nil {
		return node, err
	}
	ids := idsOf(node.allocatable, "")
	if node.inventory, err = async.Call(ctx, func() ([]device.GPU, error) { return t.allocator.deps.Driver.InventoryFor(ids) }); ctx.Err() != nil {
		return node, api.Errorf(api.ErrUnavailable, "the driver has not answered in time: check nvidia-smi on the node, then retry")
	} else if err != nil {
		return node, err
	}
	// On some nodes the scheduler never preempts a pod to free a GPU, and the queue must not wait for that. The slave pod still gets
	// the target's preemption policy, because the scheduler can preempt for its CPU or memory.
	t.entry.spec.Priority.Preempts = t.request.Pod.Priority.Preempts && t.allocator.deps.Pool.CanPreempt()
	defer func() { t.entry.capacity = len(idsOf(node.allocatable, t.entry.Resource)) }()
	asked := reserve.Spec{Resource: t.request.Resource, DeviceClass: t.request.DeviceClass}
	if err := reserve.CheckSupported(t.allocator.deps.Pool, asked); err != nil { // the node can change while a request waits
		return node, err
	}
	if t.inventory = node.inventory; t.entry.resolved {
		return node, nil
	}
	var named []device.GPU
	devices := node.allocatable
	if t.request.GPUs != nil {
		if named, devices, err = node.resolveNames(t.request.GPUs); err != nil {
			return node, err
		}
	}
	resource, err := reserve.ResourceFor(t.allocator.deps.Pool, asked, devices)
	if err == nil {
		t.entry.Resource, t.entry.named, t.entry.resolved = resource, named, true
	}
	return node, err
}

// tryAdmit decides the request and records its attachments in one step, so that the next decision counts them.
func (t *Ticket) tryAdmit(node snapshot) (admitted admission, err error) {
	a := t.allocator
	a.queue.put(t.entry) // later requests need its resource, even if it is refused
	err = a.queue.update(func(queue []entry) (entry, error) {
		node = a.current(node)
		if !t.updateCount(node) {
			return t.entry, nil
		}
		p, err := decide(node, queue, t.entry)
		if err != nil {
			return entry{}, err
		}
		admitted = admission{plan: p, attachments: t.newAttachments()}
		a.deps.Ledger.Update(func(s *ledger.State) {
			s.AddReceipt(t.request.ID, t.request.Digest, s.Transition(ledger.OnAdmit, admitted.attachments, nil))
		})
		t.entry.state, t.entry.selective = reserving, len(p.avoid) > 0
		return t.entry, nil
	})
	return admitted, err
}

// updateCount reports whether the request still needs a GPU.
func (t *Ticket) updateCount(node snapshot) bool {
	if t.request.Missing != nil {
		t.entry.Count = max(0, t.request.Missing(node.attachments))
	}
	return t.entry.Count > 0
}

func (t *Ticket) setState(s state) {
	t.entry.state = s
	t.allocator.queue.put(t.entry)
}

func (t *Ticket) newAttachments() (list ledger.Attachments) {
	req := t.request
	template := ledger.Attachment{Node: req.Pod.Node, Target: req.Target, Request: req.ID, Resource: t.entry.Resource, Terms: req.Terms, Labels: req.Pod.Labels}
	if req.Gang {
		template.Gang = ledger.NewID()
	}
	for i := range t.entry.Count {
		a := template
		if a.ID = ledger.NewID(); i < len(t.entry.named) {
			a.GPU = t.entry.named[i]
		}
		list = append(list, a)
	}
	return list
}

func (t *Ticket) reserveRequest(list ledger.Attachments, p plan) reserve.Request {
	req := reserve.Request{Spec: specFor(list[0], t.request.Pod, t.request.DeviceClass), Free: p.free, Selective: len(p.avoid) > 0}
	for _, a := range list {
		req.Wants = append(req.Wants, func(id string) bool {
			// The ledger is read again, since another attachment's slave pod can be lost at any moment.
			return (a.GPU.UUID == "" || a.GPU.Is(id)) && !slices.Contains(p.avoid, id) && !t.allocator.deps.Ledger.View().Attachments.HasDevice(id)
		})
	}
	return req
}

func specFor(a ledger.Attachment, pod target.Pod, class string) reserve.Spec {
	return reserve.Spec{Target: a.Target, Gang: a.Gang, Terms: a.Terms, Resource: a.Resource, DeviceClass: class, Grace: pod.Grace, Priority: pod.Priority}
}

// reserve gets the GPUs, and moves the attachments to Granting once the quota is acquired.
// The reconciler writes that to disk before it gives access.
func (t *Ticket) reserve(ctx context.Context, admitted admission, acquired func() error) error {
	a, list := t.allocator, admitted.attachments
	req := t.reserveRequest(list, admitted.plan)
	req.Confirm = acquired
	result, err := a.deps.Reserver.Reserve(ctx, req)
	defer a.releaseUnused(ctx, t.request.Target, result.Slaves)
	if err == nil {
		err = acquired()
	}
	if err != nil {
		return err
	}
	return a.deps.Ledger.TryUpdate(func(s *ledger.State) error {
		for i, d := range result.Devices {
			gpu, err := device.Identify(t.inventory, d.ID)
			if err != nil {
				return err
			}
			if s.Attachments.HasDevice(d.ID) {
				return api.Errorf(api.ErrUnavailable, "a slave pod was deleted during the attach: retry")
			}
			s.Transition(ledger.OnReserved, list[i:i+1], func(a *ledger.Attachment) { a.SlavePod, a.DeviceID, a.GPU = d.Slave, d.ID, gpu })
		}
		return nil
	})
}

// DryRun returns the attachments that a request would get. It reserves nothing.
// For a request that waits, too few free GPUs or a full quota give a warning instead of an error.
func (a *Allocator) DryRun(ctx context.Context, req Request) (ledger.Attachments, []api.Warning, error) {
	t := a.newTicket(req)
	node, err := t.observe(ctx)
	if err != nil {
		return nil, nil, err
	}
	p, err := decideWithActivePods(ctx, a, node, func(node snapshot) (plan, error) { return checkRules(a.current(node), a.queue.list(), t.entry) })
	var warnings []api.Warning
	for _, err := range []error{err, a.deps.Quota.DryRun(ctx, req.Target.Namespace, t.entry.Count)} {
		if req.Waits() && (isShortage(err) || isOverQuota(err)) || t.preemptionTime(ctx, err) > 0 {
			warnings = append(warnings, api.Warning{Code: api.WarnWouldWait, Message: "the request would wait in the queue: " + reasonOf(err)})
		} else if err != nil {
			return nil, nil, err
		}
	}
	list := t.newAttachments()
	if err := a.deps.Reserver.DryRun(ctx, t.reserveRequest(list, p)); err != nil {
		return nil, nil, err
	}
	for i := range list {
		list[i].ID = "" // they are only planned
	}
	return list, warnings, nil
}
