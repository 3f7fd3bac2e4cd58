package hotplug

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// What happens to the world without the daemon's doing.

// createPod replaces any pod of that name.
func (w *world) createPod(p pod) *pod {
	w.deletePod(p.name)
	if p.uid = fmt.Sprint("uid-", w.next()); p.containers == nil {
		p.containers = []string{"main"}
	}
	w.pods[p.name] = &p
	for _, name := range p.containers {
		w.start(p.target(name))
	}
	for _, g := range p.own {
		w.mayKill[g.UUID] = true
	}
	return &p
}

func (w *world) deletePod(name string) {
	if p := w.pods[name]; p != nil {
		w.finishPod(p)
		delete(w.pods, name)
	}
}

func (w *world) finishPod(p *pod) {
	p.finished = true
	for _, name := range p.containers {
		w.stop(p.target(name))
	}
	w.procs = slices.DeleteFunc(w.procs, func(proc *proc) bool { return proc.run.pod == p })
}

func (w *world) start(t target.Target) {
	p := w.pods[t.Pod]
	if p == nil || p.finished || w.running(t) != nil {
		return
	}
	id := fmt.Sprint("c", w.next())
	r := &run{
		ref: container.Ref{ID: id, PID: w.next(), Cgroup: "/" + p.uid + "/" + id}, target: t, pod: p, alive: true,
		rules: map[device.File]bool{}, nodes: map[device.File]bool{}, covered: map[device.File]bool{},
	}
	for _, g := range w.gpus {
		if p.privileged || p.seesAll || hasGPU(p.own, g) {
			r.initial = union(r.initial, slices.Concat(g.Files, g.Control))
		} else if p.hooked {
			r.initial = union(r.initial, g.Control)
		}
	}
	for _, n := range r.initial {
		r.rules[n], r.nodes[n] = true, true
	}
	w.runs = append(w.runs, r)
}

// stop ends a container. A sidecar keeps a descriptor that it was passed.
func (w *world) stop(t target.Target) {
	if r := w.running(t); r != nil {
		r.alive = false
		w.procs = slices.DeleteFunc(w.procs, func(p *proc) bool { return p.run == r && !p.inSidecar })
		w.announce()
	}
}

// hold has a process open the GPU, if the container can.
func (w *world) hold(t target.Target, g device.GPU, p proc) *proc {
	if p.run = w.running(t); !p.run.opens(g) {
		return nil
	}
	p.pid, p.gpu = w.next(), g
	w.procs = append(w.procs, &p)
	return &p
}

func (w *world) evict(s *slave) {
	if s.Evicted.IsZero() {
		s.Evicted, s.Deadline = time.Now(), time.Now().Add(podGrace+30*time.Second)
		for _, g := range s.gpus {
			w.mayKill[g.UUID] = true
		}
		w.announce()
	}
}

func (w *world) failSlave(s *slave) {
	for _, g := range s.gpus {
		w.window[g.UUID] = true
	}
	s.Ended, s.gpus, s.prepared = "it failed", nil, nil
	w.announce()
}

func (w *world) forceDelete(s *slave) {
	w.failSlave(s)
	delete(w.slaves, s.Name)
	delete(w.claims, s.Name)
}

// expire ends the evictions whose time is up, and lets DRA catch up with the clock.
func (w *world) expire() {
	for _, s := range w.slaves {
		if !s.Deadline.IsZero() && s.stopsAt.IsZero() && !time.Now().Before(s.Deadline) {
			w.checkExpiry(s)
			w.interrupted = true
			w.forceDelete(s)
		}
	}
	if w.runDRA() {
		w.announce()
	}
}

// loadUVM gives nvidia-uvm this major number, or with 0 unloads it.
func (w *world) loadUVM(major uint32) {
	w.uvmMajor = major
	control := []device.File{deviceFile("nvidiactl", 195, 255)}
	if major != 0 {
		control = append(control, deviceFile("nvidia-uvm", major, 0), deviceFile("nvidia-uvm-tools", major, 1))
	}
	for i := range w.gpus {
		w.gpus[i].Control = control
	}
}

func (w *world) reboot() {
	w.boot++
	w.procs = nil
	for _, r := range slices.Clone(w.runs) {
		if r.alive {
			w.stop(r.target)
			w.start(r.target)
		}
	}
}
