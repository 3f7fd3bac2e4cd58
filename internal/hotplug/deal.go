package hotplug

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/device"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

const (
	firstDealDelay = 100 * time.Millisecond
	lastDealDelay  = 10 * time.Second
)

// reserveNew gets each attach its GPUs, or undoes it.
func (p *pass) reserveNew(ctx context.Context) error {
	for _, request := range p.mine(ledger.Reserving).byRequest() {
		err := p.checkContainer()
		if err == nil {
			err = p.deal(ctx, request)
		}
		if err != nil {
			p.undo(request, err)
		}
	}
	return nil
}

// checkContainer fails for a container that cannot be handled, before anything is reserved for it.
func (p *pass) checkContainer() error {
	if p.stopped != nil {
		return p.stopped
	}
	_, _, err := p.inspect(p.grantOf(p.target), nil)
	return err
}

// reserveAgain reserves the very GPUs whose slave pods were lost, while the container wants or holds them.
func (p *pass) reserveAgain(ctx context.Context) error {
	lost := where(p.mine(ledger.Attached, ledger.Revoking), func(a ledger.Attachment) bool {
		return !reserved(a) && a.Leave.Reason != ledger.Taken && (a.Leave.Reason != ledger.Reclaimed || outlived(a))
	})
	if len(lost) == 0 {
		p.note.nextDeal, p.note.dealDelay = time.Time{}, 0
		return nil
	}
	p.lookAgainIn(waitPoll) // also to see another pod get the GPU
	if time.Now().Before(p.note.nextDeal) {
		return nil
	}
	var err error
	for _, a := range lost {
		failure := p.deal(ctx, attachments{a})
		p.restored, err = p.restored || failure == nil, cmp.Or(err, failure)
	}
	if err != nil {
		p.note.dealDelay = min(max(2*p.note.dealDelay, firstDealDelay), lastDealDelay)
		p.note.nextDeal = time.Now().Add(p.note.dealDelay)
	}
	return err
}

// deal reserves a GPU for each of wants, or none. The device plugin picks the GPUs, so it goes on reserving
// until it has been dealt suitable ones, and then releases the rest.
//
// The slave pods are recorded only at the end. After a crash they are strays, which the next pass deletes.
func (p *pass) deal(ctx context.Context, wants attachments) error {
	pod, err := p.askPod(ctx)
	if err != nil {
		return err
	}
	inventory, err := p.parts.Driver.Inventory()
	if err != nil {
		return err
	}
	if err := acquire(ctx, p.pool); err != nil {
		return err
	}
	defer p.pool.Release(1)
	free, err := p.freeFor(ctx, wants)
	if err != nil {
		return err
	}

	claim := reserve.Claim{Target: p.target, Gang: wants[0].Gang, Grace: pod.Grace}
	kept, spare, err := p.draw(ctx, claim, wants, free)
	if err == nil {
		err = p.assign(wants, kept, inventory)
	}
	if err != nil {
		spare = append(spare, kept...)
	}
	if len(spare) > 0 {
		var names []string
		for _, r := range spare {
			names = append(names, r.Slave)
		}
		p.err = cmp.Or(p.err, p.parts.Pool.Release(ctx, names))
	}
	return err
}

// draw reserves until it has a suitable GPU for each of wants, out of a number that are free.
func (p *pass) draw(ctx context.Context, claim reserve.Claim, wants attachments, free int) (kept, spare []reserve.Reservation, err error) {
	for missing := len(wants); missing > 0; {
		if missing > free {
			return kept, spare, api.Errorf(api.ErrUnavailable, "the device plugin deals no GPU that suits: retry")
		}
		pods, gpusEach := missing, 1
		if claim.Gang != "" {
			pods, gpusEach = 1, missing
		}
		drawn, err := p.parts.Pool.Reserve(ctx, claim, pods, gpusEach)
		if err != nil {
			return kept, append(spare, drawn...), err
		}
		free -= missing
		for _, r := range drawn {
			if slices.ContainsFunc(r.DeviceIDs, func(id string) bool { return !p.suits(wants[0], id) }) {
				spare = append(spare, r)
			} else {
				kept, missing = append(kept, r), missing-len(r.DeviceIDs)
			}
		}
	}
	return kept, spare, nil
}

// suits reports whether an attachment can use a GPU: its own again, or for a new one any that no other has.
// A GPU that is free in the books can still be another's, whose slave pod was lost and whose holders live.
func (m *Manager) suits(a ledger.Attachment, id string) bool {
	if a.Phase == ledger.Reserving {
		return !m.claimed(id)
	}
	return a.GPU.Is(id)
}

func (p *pass) assign(wants attachments, reservations []reserve.Reservation, inventory []device.GPU) error {
	assigned := map[string]ledger.Attachment{}
	for _, r := range reservations {
		for _, id := range r.DeviceIDs {
			a := wants[len(assigned)]
			a.SlavePod, a.DeviceID = r.Slave, id
			if a.Phase == ledger.Reserving {
				gpu, err := identify(inventory, id)
				if err != nil {
					return err
				}
				a.Phase, a.GPU = ledger.Granting, gpu
			}
			assigned[a.ID] = a
		}
	}
	if err := p.parts.Ledger.Update(wants.edit(func(a *ledger.Attachment) { *a = assigned[a.ID] })); err != nil {
		return err
	}
	p.dealt = append(p.dealt, wants...)
	return nil
}

func identify(inventory []device.GPU, id string) (device.GPU, error) {
	if err := device.CheckID(id); err != nil {
		return device.GPU{}, err
	}
	i := slices.IndexFunc(inventory, func(g device.GPU) bool { return g.Is(id) && len(g.Nodes) > 0 })
	if i < 0 {
		return device.GPU{}, api.Errorf(api.ErrUnavailable, "the kubelet dealt GPU %s, which does not answer the driver: check nvidia-smi and dmesg on the node", id)
	}
	return inventory[i], nil
}
