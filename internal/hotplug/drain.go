package hotplug

import (
	"cmp"
	"context"
	"slices"
	"syscall"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
)

// drain deals with the processes that hold revoked GPUs, and passes on the GPUs that none holds.
// It comes after revoke, since until then a process can open the device at any moment.
func (p *pass) drain(context.Context) error {
	leaving := p.mine(ledger.Revoking)
	if len(leaving) == 0 {
		return nil
	}
	sought, err := p.seek(leaving)
	if err != nil {
		return err
	}
	if p.holders, err = p.findHolders(sought); err != nil {
		return err
	}
	held := where(leaving, func(a ledger.Attachment) bool { return len(holdersOf(a, p.holders)) > 0 })
	refused := where(leaving, func(a ledger.Attachment) bool {
		return mayStay(a) && slices.ContainsFunc(held, func(b ledger.Attachment) bool { return mayStay(b) && b.Leave.Request == a.Leave.Request })
	})
	free := where(leaving, func(a ledger.Attachment) bool { return !held.has(a) && !refused.has(a) && !p.granted(a) })
	if len(refused)+len(free) > 0 {
		p.parts.Ledger.Note(func(s *ledger.State) {
			free.edit(func(a *ledger.Attachment) { a.Phase = ledger.Releasing })(s)
			refused.edit(func(a *ledger.Attachment) {
				forgetReceipt(s, a.Leave.Request)
				a.Phase, a.Leave, p.restored = ledger.Attached, ledger.Leave{}, true
			})(s)
		})
	}
	if len(held) > 0 {
		p.lookAgainIn(waitPoll)
	}
	return p.end(where(held, func(a ledger.Attachment) bool { return a.Leave.OnBusy == ledger.Kill }), sought)
}

// end sends the container's holders SIGTERM once, and SIGKILL whenever they are seen after their grace period.
func (p *pass) end(held attachments, sought []container.Sought) error {
	ref, _ := p.ref()
	var toTerminate, toKill attachments
	for _, a := range held {
		own := where(holdersOf(a, p.holders), isOwn)
		if len(own) == 0 {
			continue
		}
		if slices.ContainsFunc(own, func(h api.Process) bool { return h.PID == ref.PID }) {
			p.warn(api.WarnEndedInit, "the first process of %v held the GPU: ending it stops the container", p.target)
		}
		switch killAt := a.Leave.KillAt; {
		case killAt.IsZero() && a.Leave.Grace > 0:
			toTerminate = append(toTerminate, a)
		case !time.Now().Before(killAt):
			toKill = append(toKill, a)
		}
		if !outlived(a) {
			p.lookAgainIn(holderPoll)
		}
	}
	signal := func(list attachments, sig syscall.Signal) error {
		if len(list) == 0 {
			return nil
		}
		err := p.parts.Processes.Signal(ref, where(sought, func(s container.Sought) bool {
			return slices.ContainsFunc(list, func(a ledger.Attachment) bool { return a.GPU.UUID == s.UUID })
		}), sig)
		// The grace period runs even if the signal failed, or a container could stop the clock.
		if first := where(list, func(a ledger.Attachment) bool { return a.Leave.KillAt.IsZero() }); len(first) > 0 {
			p.parts.Ledger.Note(first.edit(func(a *ledger.Attachment) { a.Leave.KillAt = time.Now().Add(time.Duration(a.Leave.Grace)) }))
		}
		return err
	}
	return cmp.Or(signal(toTerminate, syscall.SIGTERM), signal(toKill, syscall.SIGKILL))
}

// killPatience is how long a process may take to go after SIGKILL before it counts as one that will not die.
const killPatience = 5 * time.Second

func outlived(a ledger.Attachment) bool {
	return !a.Leave.KillAt.IsZero() && time.Since(a.Leave.KillAt) > killPatience
}

// seek says what to look for to find the holders of the GPUs.
// It leaves out those that the container can open by its own right, whose holders are not our concern.
func (p *pass) seek(list attachments) ([]container.Sought, error) {
	var sought []container.Sought
	for _, a := range list {
		enforced, err := p.enforced(a)
		if err != nil {
			return nil, err
		}
		if !enforced {
			continue
		}
		// The driver's list only adds to the scan of /proc, and a broken driver must not pin its GPU.
		computing, err := p.parts.Driver.Computing(a.GPU.UUID)
		if err != nil {
			p.parts.Log.Debug("looking for holders without the driver's list", "error", err)
		}
		sought = append(sought, container.Sought{UUID: a.GPU.UUID, Nodes: a.GPU.Nodes, Computing: computing})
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
