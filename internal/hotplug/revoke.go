package hotplug

import (
	"context"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
)

// revoke takes back every gift that no attachment calls for.
func (p *pass) revoke(context.Context) error {
	grant := p.grantOf(p.target)
	if grant == nil {
		return nil
	}
	wanted := union(
		where(p.mine(ledger.Granting, ledger.Attached), reserved).nodes(),
		p.mine(ledger.Granting, ledger.Attached, ledger.Revoking).control())
	unwanted := func(gift ledger.Gift) bool { return !slices.Contains(wanted, gift.Node) }
	gifts, ref := where(grant.Gifts, unwanted), container.Ref(grant.Container)
	if len(gifts) == 0 {
		return nil
	}
	if err := p.parts.Devices.Deny(ref, giftNodes(gifts, isRule)); err != nil {
		return err
	}
	// The container controls its /dev, so a failure here must not keep the GPU reserved.
	if err := p.parts.Devices.RemoveNodes(ref, giftNodes(gifts, isFile)); err != nil {
		p.warn(api.WarnNodeLeft, "a device node stays in %v, where it opens nothing: %v", p.target, err)
	}
	p.parts.Ledger.Note(func(s *ledger.State) {
		grant := grantTo(s, p.target)
		grant.Gifts = slices.DeleteFunc(grant.Gifts, unwanted)
	})
	return nil
}

// granted reports whether a cgroup rule of ours may still let the container open a's GPU.
func (m *Manager) granted(a ledger.Attachment) bool {
	grant := m.grantOf(a.Target)
	return grant != nil && slices.ContainsFunc(grant.Gifts, func(g ledger.Gift) bool { return g.Rule && slices.Contains(a.GPU.Nodes, g.Node) })
}

// release deletes the slave pods that have nothing left to reserve, and forgets their attachments.
func (p *pass) release(ctx context.Context) error {
	others := p.mine(ledger.Granting, ledger.Attached, ledger.Revoking)
	going := where(p.mine(ledger.Releasing), func(a ledger.Attachment) bool {
		return !reserved(a) || !slices.ContainsFunc(others, func(b ledger.Attachment) bool { return b.SlavePod == a.SlavePod })
	})
	if len(going) == 0 {
		return nil
	}
	var slaves []string
	for _, a := range where(going, reserved) {
		slaves = union(slaves, []string{a.SlavePod})
	}
	if len(slaves) > 0 {
		if err := p.parts.Pool.Release(ctx, slaves); err != nil {
			return err
		}
	}
	p.parts.Ledger.Note(func(s *ledger.State) { s.Attachments = slices.DeleteFunc(s.Attachments, going.has) })
	for _, a := range going {
		p.event("GPUDetached", "%s is back with the scheduler: %s", a.GPU.UUID, explain(a.Leave.Reason))
	}
	return nil
}

func explain(reason ledger.Reason) string {
	switch reason {
	case ledger.Detached:
		return "it was detached"
	case ledger.Undone:
		return "its attach could not be finished"
	case ledger.PodEnded:
		return "the container has ended for good"
	case ledger.Reclaimed:
		return "its slave pod was evicted"
	case ledger.Taken:
		return "it lost its reservation to another pod"
	case ledger.Rebooted:
		return "the node has rebooted"
	}
	return string(reason)
}
