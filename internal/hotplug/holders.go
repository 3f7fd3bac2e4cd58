package hotplug

import (
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
)

// holdersAcross returns the holders of attachments in any number of locked containers.
func (m *Manager) holdersAcross(list attachments) (holders []api.Process, err error) {
	for _, t := range list.targets() {
		p := m.newPass(t)
		sought, err := p.seek(where(p.mine(), list.has))
		if err != nil {
			return nil, err
		}
		found, err := p.findHolders(sought)
		if err != nil {
			return nil, err
		}
		holders = append(holders, found...)
	}
	return holders, nil
}

// seek says what to look for to find the holders of the GPUs.
// It leaves out those that the container can open by its own right, whose holders are not our concern.
func (p *pass) seek(list attachments) ([]container.Sought, error) {
	var sought []container.Sought
	var uuids []string
	for _, a := range list {
		enforced, err := p.enforced(a)
		if err != nil {
			return nil, err
		}
		if enforced {
			sought, uuids = append(sought, container.Sought{UUID: a.GPU.UUID, Nodes: a.GPU.Nodes}), append(uuids, a.GPU.UUID)
		}
	}
	if len(sought) == 0 {
		return nil, nil
	}
	// The driver's list only adds to the scan of /proc, and a broken driver must not pin its GPU.
	computing, err := p.parts.Driver.Computing(uuids)
	if err != nil {
		p.parts.Log.Debug("looking for holders without the driver's list", "error", err)
	}
	for i := range sought {
		sought[i].Computing = computing[sought[i].UUID]
	}
	return sought, nil
}

// enforced reports whether the container's access to a's GPU is up to us, and warns if not.
func (p *pass) enforced(a ledger.Attachment) (bool, error) {
	ref, known := p.ref()
	if !known || p.granted(a) {
		return known, nil
	}
	allowed, err := p.parts.Devices.Allowed(ref, a.GPU.Nodes)
	if err != nil || slices.Contains(allowed, false) {
		return true, err
	}
	p.warn(api.WarnNotEnforced, "%v can open %s whether or not it is attached, as a privileged container can: only the reservation changes", p.target, a.GPU.UUID)
	return false, nil
}

func (p *pass) findHolders(sought []container.Sought) ([]api.Process, error) {
	if len(sought) == 0 {
		return nil, nil
	}
	ref, _ := p.ref()
	return p.parts.Processes.Holders(ref, sought)
}

func holdersOf(a ledger.Attachment, holders []api.Process) []api.Process {
	return where(holders, func(h api.Process) bool { return h.GPU == a.GPU.UUID })
}

func isOwn(h api.Process) bool { return !h.Foreign }
