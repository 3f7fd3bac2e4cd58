package hotplug

import (
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
)

// checkAlways checks the promises that must be true between any two calls to a dependency.
func (w *world) checkAlways() {
	for _, g := range w.gpus {
		if len(g.Files) == 0 {
			continue // off the bus
		}
		users := w.users(g)
		if len(users) > 1 {
			w.t.Errorf("%s has two owners: %v", g.UUID, users)
		}
		if s := w.slaveOf(g); len(users) == 1 && !w.window[g.UUID] && (s == nil || s.Target != users[0]) {
			w.t.Errorf("%v has %s with no reservation", users[0], g.UUID)
		}
	}
	for _, r := range w.runs {
		for _, n := range r.initial {
			if r.alive && (!r.rules[n] || !r.nodes[n]) {
				w.t.Errorf("%v lost %s, which it was started with", r.target, n.Path)
			}
		}
	}
}

// checkGrant checks that a GPU is reserved and prepared, and its rule on record, before it is given.
func (w *world) checkGrant(r *run, n device.File) {
	for _, g := range w.gpus {
		if s := w.slaveOf(g); g.Files[0] == n && !w.interrupted && (s == nil || s.Target != r.target) {
			w.t.Errorf("%v is given %s with no reservation", r.target, g.UUID)
		} else if g.Files[0] == n && !w.interrupted && !hasGPU(s.listed(), g) {
			w.t.Errorf("%v is given %s, which is not prepared for %s", r.target, g.UUID, s.Name)
		}
	}
	state := w.stored()
	if grant, _ := state.GrantTo(r.target); grant.Container.ID != r.ref.ID || !grant.Allows(n) {
		w.t.Errorf("%v is given %s before the ledger on disk says so", r.target, n.Path)
	}
}

// checkExpiry checks that an eviction, which the daemon had time for, does not run out on a container with access.
func (w *world) checkExpiry(s *slave) {
	r := w.running(s.Target)
	if r == nil || r.pod.terminating || w.healthySince.IsZero() || s.Deadline.Sub(w.healthySince) < 15*time.Second {
		return
	}
	for _, g := range s.gpus {
		if r.rules[g.Files[0]] && !r.native(g.Files[0]) {
			w.t.Errorf("the eviction of %s ran out with %s still granted", s.Name, g.UUID)
		}
	}
}

// checkSettled checks that the kernel, the cluster and the disk agree, once nothing is down and nothing is pending.
func (w *world) checkSettled() {
	state := w.stored()
	if state.Rebuilding {
		w.t.Fatalf("the ledger is still being rebuilt")
	}
	for _, a := range state.Attachments {
		w.checkAttachment(a)
	}
	for name := range w.claims {
		if !slices.Contains(state.Attachments.SlavePods(), name) {
			w.t.Fatalf("the claim of %s has leaked", name)
		}
	}
	for _, s := range w.slaveList() {
		if !slices.ContainsFunc(state.Attachments, func(a ledger.Attachment) bool { return a.SlavePod == s.Name }) {
			w.t.Fatalf("slave pod %s has leaked", s.Name)
		}
	}
	for _, grant := range state.Grants {
		if !slices.Contains(state.Attachments.Targets(), grant.Target) {
			w.t.Fatalf("the record of a grant to %v has leaked", grant.Target)
		}
	}
	for _, r := range where(w.runs, func(r *run) bool { return r.alive }) {
		mine := where(state.Attachments, func(a ledger.Attachment) bool { return a.Target == r.target && a.Phase != ledger.Releasing })
		// The source of a move keeps its driver files and mounts for as long as the GPU may come back.
		owned := state.Attachments.Of(r.target).Where(ledger.Attachment.OwnsGPU)
		w.checkFiles(r, owned)
		w.checkDeviceFiles(r, owned)
		due := union(mine.In(ledger.Attached).Where(ledger.Attachment.IsReserved).GPUFiles(), mine.ControlFiles())
		for _, g := range w.gpus {
			for _, n := range slices.Concat(g.Files, g.Control) {
				if !r.native(n) && !slices.Contains(due, n) && (r.rules[n] || r.nodes[n] && !w.leftovers) {
					w.t.Fatalf("%s has leaked into %v: rule %v, node %v, ledger %s", n.Path, r.target, r.rules[n], r.nodes[n], w.disk)
				}
			}
		}
	}
	for _, p := range w.procs {
		owner := w.ordinaryOwner(p.gpu)
		if owner != nil && !p.run.native(p.gpu.Files[0]) && !p.unkillable && !p.inSidecar && !p.opaque {
			w.t.Fatalf("process %d still holds %s, which pod %s has", p.pid, p.gpu.UUID, owner.name)
		}
	}
	for _, g := range w.gpus {
		if s, users := w.slaveOf(g), w.users(g); len(users) == 0 || s != nil && s.Target == users[0] {
			delete(w.window, g.UUID)
		}
		if s := w.slaveOf(g); w.ordinaryOwner(g) == nil && (s == nil || s.Evicted.IsZero()) &&
			!slices.ContainsFunc(state.Attachments, func(a ledger.Attachment) bool { return a.GPU.UUID == g.UUID && a.Revocation.OnBusy == ledger.Kill }) {
			delete(w.mayKill, g.UUID)
		}
	}
}

func (w *world) checkAttachment(a ledger.Attachment) {
	r, p := w.running(a.Target), w.pods[a.Target.Pod]
	s := w.slaveOf(a.GPU)
	switch {
	case a.Phase == ledger.Releasing && a.Gang != "" && s != nil: // waits for the rest of its gang
	case a.IsMoveSource() && w.stored().Attachments.HasDestinationOf(a) && len(w.users(a.GPU)) > 0: // waits for its destination's holder
	case a.Phase == ledger.Revoking && len(w.users(a.GPU)) > 0: // waits for a holder
	case a.Phase == ledger.Revoking && a.GPU.IsMIG() && slices.ContainsFunc(w.procs, func(p *proc) bool { return p.run.target == a.Target && p.gpu.IsMIG() }): // or for a holder of its parent
	case a.Phase != ledger.Attached:
		w.t.Fatalf("%s is stuck in phase %s", a.GPU.UUID, a.Phase)
	case p == nil || p.uid != a.Target.PodUID || p.finished:
		w.t.Fatalf("%s is still attached to a pod that has ended", a.GPU.UUID)
	case !a.IsReserved() && w.cordoned: // cannot be reserved again
	case s == nil || s.Name != a.SlavePod:
		w.t.Fatalf("%s is attached and not reserved", a.GPU.UUID)
	case r != nil && !r.blocked && !r.opens(a.GPU):
		w.t.Fatalf("%v cannot open %s, which is attached", a.Target, a.GPU.UUID)
	}
}
