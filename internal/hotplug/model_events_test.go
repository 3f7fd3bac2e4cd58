package hotplug

import (
	"slices"
	"time"

	"pgregory.net/rapid"

	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
)

type event struct {
	name string
	do   func()
}

// drawEvent picks something that can happen at any moment, also between two steps of a request.
func (m *model) drawEvent(t *rapid.T) func() {
	if seconds := rapid.Uint64().Draw(t, "pause") * 2654435761 % 500; seconds > 0 && seconds < 23 {
		return func() { time.Sleep(time.Duration(seconds) * time.Second) }
	}
	return m.drawInstantEvent(t)
}

func (m *model) drawInstantEvent(t *rapid.T) func() {
	to, g := m.drawTarget(t), m.gpus[rapid.IntRange(0, len(m.gpus)-1).Draw(t, "gpu")]
	holder := rapid.SampledFrom([]proc{{}, {}, {ignoresTerm: true}, {unkillable: true}, {inSidecar: true}, {monitor: true}, {opaque: true}, {computesOn: m.gpus[0].UUID}}).Draw(t, "holder")
	onSlave := func(do func(*slave)) func() {
		return func() {
			if s := m.slaveOf(g); s != nil {
				do(s)
			}
		}
	}
	onRun := func(do func(*run)) func() {
		return func() {
			if r := m.running(to); r != nil {
				do(r)
			}
		}
	}
	open := func() {
		for _, user := range m.users(g) {
			m.hold(user, g, holder)
		}
	}
	openAll := func() {
		for _, g = range m.gpus {
			open()
		}
	}
	rival := func() {
		if m.deletePod("rival"); hasGPU(m.free(), g) {
			m.createPod(pod{name: "rival", own: []device.GPU{g}})
			delete(m.promised, g.UUID)
		}
	}
	events := []event{
		{"a process opens the GPU", open},
		{"processes open every GPU", openAll},
		{"processes start or stop opening GPUs at the last moment", func() { m.opensAtRevoke = !m.opensAtRevoke }},
		{"holders exit", func() { m.procs = slices.DeleteFunc(m.procs, func(p *proc) bool { return p.gpu.UUID == g.UUID }) }},
		{"the slave pod is force-deleted", onSlave(m.forceDelete)},
		{"the slave pod is force-deleted, and a rival gets the GPU", onSlave(func(s *slave) { m.forceDelete(s); rival() })},
		{"the slave pod fails", onSlave(m.failSlave)},
		{"the slave pod is evicted", onSlave(func(s *slave) {
			m.evict(s)
			for _, g := range s.gpus {
				delete(m.promised, g.UUID)
			}
		})},
		{"the container restarts", func() { m.stop(to); m.start(to) }},
		{"the container stops", func() { m.stop(to) }},
		{"the container starts", func() { m.start(to) }},
		{"the pod is replaced", func() {
			if p := m.pods[to.Pod]; p != nil {
				m.createPod(pod{name: p.name, containers: p.containers, privileged: p.privileged, hooked: p.hooked, seesAll: p.seesAll, nonRoot: p.nonRoot})
			}
		}},
		{"the pod finishes", onRun(func(r *run) { m.finishPod(r.pod) })},
		{"the pod starts to terminate", onRun(func(r *run) { r.pod.terminating = true })},
		{"an ordinary pod gets the GPU", rival},
		{"the ordinary pod goes", func() { m.deletePod("rival") }},
		{"a grant disappears", onRun(func(r *run) {
			if !r.native(g.Files[0]) {
				delete(r.rules, g.Files[0])
			}
		})},
		{"a device file disappears", onRun(func(r *run) {
			if !r.native(g.Control[0]) {
				delete(r.nodes, g.Control[0])
			}
		})},
		{"the container blocks or unblocks its /dev", onRun(func(r *run) { r.blocked = !r.blocked })},
		{"nvidia-uvm is reloaded or unloaded", func() { m.loadUVM([]uint32{509, 510, 511, 0}[g.Index]) }},
		{"the node is cordoned or uncordoned", func() { m.cordoned = !m.cordoned }},
		{"the plugin allocates in another order", func() { m.firstChoice = g.Index }},
	}
	if m.hasUsedDRA {
		events = append(events, []event{
			{"the claim is deleted", onSlave(m.deleteClaim)},
			{"the claim is deleted, and a rival gets the GPU", onSlave(func(s *slave) { m.deleteClaim(s); rival() })},
			{"the DRA driver stops or starts", func() { m.down[draDriver] = m.usesDRA && !m.down[draDriver] }},
			{"preparing starts or stops failing", func() { m.down[preparing] = !m.down[preparing] }},
			{"preparing takes another time", func() { m.slow[preparing] = time.Duration(g.Index) * time.Second }},
			{"the node changes between DRA and the device plugin", m.switchKind},
		}...)
	}
	event := events[rapid.Uint64().Draw(t, "event")*2654435761%uint64(len(events))]
	return func() {
		t.Logf("%s (%v, GPU %d)", event.name, to, g.Index)
		event.do()
	}
}
