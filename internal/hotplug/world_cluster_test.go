package hotplug

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/cri"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// The world as Cluster, Pool, Runtime and the ledger's disk.

func (w *world) Pod(ctx context.Context, namespace, name string) (target.Pod, bool, error) {
	found, err := askWithin(ctx, w, apiServer, func() target.Pod {
		w.podReads++
		p := w.pods[name]
		if p == nil || namespace != p.target("").Namespace {
			return target.Pod{}
		}
		return target.Pod{UID: p.uid, Node: nodeName, Local: true, Containers: p.containers, Grace: podGrace, Terminating: p.terminating, Finished: p.finished, Done: p.done, Priority: p.priority}
	})
	return found, found.UID != "", err
}

func (w *world) Allocatable(ctx context.Context) (devices []reserve.Device, err error) {
	err = w.callWithin(ctx, kubelet, func() error {
		if w.usesDRA && w.down[draDriver] {
			return api.Errorf(api.ErrUnavailable, "the DRA driver is not running")
		}
		w.detectedDRA = w.usesDRA
		for _, g := range w.gpus {
			if !w.oldKubelet {
				devices = append(devices, reserve.Device{Resource: w.resourceOf(g), ID: g.UUID})
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return devices, nil
}

func (w *world) DryRun(context.Context, reserve.Spec, int) error {
	return w.call(apiServer, func() error { return nil })
}

func (w *world) Allocations(ctx context.Context) (reserve.Allocations, error) {
	return askWithin(ctx, w, kubelet, func() reserve.Allocations {
		allocations, slaves := slices.Clone(w.finished), w.slaveList()
		for _, g := range w.gpus {
			if p := w.ordinaryOwner(g); p != nil && w.slaveOf(g) == nil {
				allocations = append(allocations, reserve.Allocation{DeviceID: g.UUID, Namespace: p.target("").Namespace, Pod: p.name, Container: p.containers[0]})
				continue
			}
			for _, s := range slaves {
				if hasGPU(s.listed(), g) {
					allocations = append(allocations, reserve.Allocation{DeviceID: g.UUID, Namespace: kube.SlaveNamespace, Pod: s.Name})
				}
			}
		}
		return allocations
	})
}

func (w *world) Slaves(context.Context) (map[string]reserve.Slave, error) { return w.CachedSlaves() }

// CachedSlaves fails while the API server is down, but is never slow.
func (w *world) CachedSlaves() (slaves map[string]reserve.Slave, err error) {
	err = w.callNow(apiServer, func() error {
		slaves = map[string]reserve.Slave{}
		for name, s := range w.slaves {
			slaves[name] = s.Slave
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return slaves, nil
}

func (w *world) OwnerGone(context.Context, reserve.Slave) (bool, error) {
	return ask(w, apiServer, func() bool { return w.nodeReplaced })
}

func (w *world) CheckRoom(context.Context, reserve.Spec, int, int) error {
	return w.call(apiServer, func() error {
		if w.noRoom {
			return api.Errorf(api.ErrInsufficient, "Insufficient cpu")
		}
		return nil
	})
}

func (w *world) Changed() <-chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.changed
}

// worldPool and worldDevices each have a Prefetch, which has no effect of its own.
type (
	worldPool    struct{ *world }
	worldDevices struct{ *world }
)

func (worldPool) Prefetch(context.Context)  {}
func (worldDevices) Prefetch(container.Ref) {}

func (w *world) awaitScheduler(ctx context.Context) error {
	w.mu.Lock()
	w.creates++
	scheduling := w.scheduling
	w.mu.Unlock()
	select {
	case <-time.After(scheduling):
		return nil
	case <-ctx.Done():
		return api.Errorf(api.ErrUnavailable, "a slave pod was not admitted in time")
	}
}

func (w *world) CreateSlaves(ctx context.Context, spec reserve.Spec, pods, gpusEach int) (made []reserve.Reservation, err error) {
	err = w.awaitScheduler(ctx)
	for i := 0; i < pods && err == nil; i++ {
		err = w.callWithin(ctx, apiServer, func() error {
			if w.cordoned {
				return api.Errorf(api.ErrDenied, "the node is cordoned")
			}
			s := w.newSlave(spec, gpusEach)
			if free := w.free(); len(free) >= gpusEach && !w.noRoom && !w.usesDRA {
				s.Admitted, s.gpus = true, free[:gpusEach]
			}
			w.announce()
			if made = append(made, reserve.Reservation{Slave: s.Name, DeviceIDs: uuids(s.gpus)}); !s.Admitted {
				return api.Errorf(api.ErrInsufficient, "the slave pod is unschedulable")
			}
			return nil
		})
	}
	if err == nil {
		err = w.callWithin(ctx, kubelet, func() error { return nil })
	}
	return made, err
}

func (w *world) Release(ctx context.Context, names []string) (released []string, err error) {
	var terminating []string
	for _, name := range names {
		failure := w.callWithin(ctx, apiServer, func() error {
			if slices.Contains(w.finalizers, name) {
				return api.Errorf(api.ErrUnavailable, "slave pod %s has a finalizer", name)
			}
			if w.terminate(w.slaves[name]) {
				terminating = append(terminating, name)
				w.announce()
				return nil
			}
			if s := w.slaves[name]; s != nil && w.kubeletLag > 0 {
				for _, id := range uuids(s.gpus) {
					w.finished = append(w.finished, reserve.Allocation{DeviceID: id, Namespace: kube.SlaveNamespace, Pod: name})
				}
			}
			delete(w.slaves, name)
			w.announce()
			return nil
		})
		w.awaitKubelet(name)
		if err = errors.Join(err, failure); failure == nil {
			released = append(released, name)
		}
	}
	if len(terminating) > 0 && !w.await(ctx, 15*time.Second, func() bool {
		terminating = where(terminating, func(name string) bool { return w.slaves[name] != nil })
		return len(terminating) == 0
	}) {
		released = where(released, func(name string) bool { return !slices.Contains(terminating, name) })
		err = errors.Join(err, api.Errorf(api.ErrUnavailable, "a slave pod is deleted, but its claim still has its GPUs"))
	}
	if failure := w.callWithin(ctx, kubelet, func() error { return nil }); failure != nil {
		return nil, failure
	}
	return released, err
}

// awaitKubelet returns once the kubelet has stopped listing a deleted slave pod. Nothing announces that.
func (w *world) awaitKubelet(name string) {
	w.mu.Lock()
	lag := w.kubeletLag
	w.mu.Unlock()
	if lag > 0 {
		time.Sleep(lag)
		w.mu.Lock()
		defer w.mu.Unlock()
		w.finished = where(w.finished, func(a reserve.Allocation) bool { return a.Pod != name })
	}
}

func (w *world) Relabel(_ context.Context, name string, spec reserve.Spec) error {
	return w.call(apiServer, func() error {
		s := w.slaves[name]
		if s == nil {
			return api.Errorf(api.ErrUnavailable, "there is no such pod")
		}
		if w.unpatchable {
			return api.Errorf(api.ErrDenied, "pods cannot be patched")
		}
		if s.Placeholder {
			s.Gang = spec.Gang
		}
		s.Target, s.Terms, s.Placeholder = spec.Target, spec.Terms, spec.Target == target.Target{}
		w.announce()
		return nil
	})
}

func (w *world) Cordoned(context.Context) (bool, error) {
	return ask(w, apiServer, func() bool { return w.cordoned })
}

type worldRuntime struct{ *world }

func (w worldRuntime) Containers(context.Context) (map[string]target.Target, error) {
	return ask(w.world, runtime, func() map[string]target.Target {
		running := map[string]target.Target{}
		for _, r := range where(w.runs, func(r *run) bool { return r.alive }) {
			running[r.ref.ID] = r.target
		}
		return running
	})
}

func (w worldRuntime) Running(_ context.Context, t target.Target) (cri.Container, bool, error) {
	c, err := ask(w.world, runtime, func() cri.Container {
		r := w.running(t)
		if r == nil || w.unstarted {
			return cri.Container{}
		}
		c := cri.Container{ID: r.ref.ID, PID: r.ref.PID, Privileged: r.pod.privileged}
		if !r.pod.hooked {
			c.Devices = device.Numbers(r.initial)
		}
		return c
	})
	return c, c.ID != "", err
}

func (w *world) save(state ledger.State) error {
	return w.call(disk, func() (err error) {
		if err := state.Validate(); err != nil {
			w.t.Errorf("the daemon writes a ledger that it would refuse to read: %v", err)
		}
		w.disk, err = json.Marshal(state)
		return err
	})
}

func (w *world) record(e target.Event) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.crashed {
		if w.events = append(w.events, e); w.onEvent != nil {
			w.onEvent(e)
		}
	}
}

func uuids(gpus []device.GPU) (ids []string) {
	for _, g := range gpus {
		ids = append(ids, g.UUID)
	}
	return ids
}
