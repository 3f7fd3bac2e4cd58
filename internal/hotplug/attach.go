package hotplug

import (
	"cmp"
	"context"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/device"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Attach gives a running container more GPUs: all that were asked for, or none.
// Once it is on record it goes on when ctx ends, and is done or undone.
func (m *Manager) Attach(ctx context.Context, req api.AttachRequest) (api.Result, error) {
	if req.Namespace = cmp.Or(req.Namespace, defaultNamespace); req.GPUs == nil {
		req.Count = cmp.Or(req.Count, new(1))
	}
	if err := validateAttach(req); err != nil {
		return api.Result{}, err
	}
	if req.DryRun {
		return m.rehearse(ctx, req)
	}
	r, end, err := m.begin(ctx, api.MethodAttach, req.RequestID, req)
	if err != nil {
		return api.Result{}, err
	}
	defer end()

	if receipt, ok := m.receipt(r); ok {
		// A crash may have left the first try unfinished. If it turns out undone, this one starts afresh.
		for _, t := range where(m.onRecord(receipt), inPhase(ledger.Reserving, ledger.Granting)).targets() {
			if err := m.newPass(t).lockAndConverge(context.WithoutCancel(ctx)); err != nil {
				return api.Result{}, err
			}
		}
		if receipt, ok := m.receipt(r); ok {
			return m.answer(receipt, nil), nil
		}
	}

	p, wants, err := m.plan(ctx, req)
	if err != nil {
		p.attachFailed(err)
		return api.Result{}, err
	}
	var result api.Result
	err = m.withContainers(ctx, []target.Target{p.target}, func() (err error) {
		result, err = p.attach(context.WithoutCancel(ctx), r, wants)
		return err
	})
	p.attachFailed(err)
	return result, err
}

func (p *pass) attach(ctx context.Context, r request, wants attachments) (api.Result, error) {
	for i := range wants {
		wants[i].ID, wants[i].Request = newID(), r.id
	}
	err := p.parts.Ledger.Update(func(s *ledger.State) {
		s.Attachments = append(s.Attachments, wants...)
		addReceipt(s, r, wants)
	})
	if err != nil {
		return api.Result{}, err
	}

	p.converge(ctx)
	if err := p.failed[r.id]; err != nil {
		return api.Result{}, err
	}
	ref, _ := p.ref()
	p.warnings = p.parts.Devices.Warnings(ref) // those so far concern the container's other GPUs
	p.adviseOnFiles()
	result := api.Result{}
	for _, a := range where(p.mine(), wants.has) {
		result.Attachments = append(result.Attachments, describe(a))
		if _, err := p.enforced(a, a.GPU.Nodes); err != nil {
			p.parts.Log.Warn("cannot tell whether an attachment is enforced", "error", err)
		}
		if !slices.ContainsFunc(a.GPU.Control, func(n device.Node) bool { return n.Path == "/dev/nvidia-uvm" }) {
			p.warn(api.WarnNoUVM, "the node has no nvidia-uvm device, which CUDA needs: run `modprobe nvidia-uvm`, then detach and attach again")
		}
	}
	result.Warnings = p.warnings
	return result, nil
}
