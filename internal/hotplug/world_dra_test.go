package hotplug

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve/dra"
)

// The world as a node with DRA: the claims, the DRA driver, and the parts of the Pool that deal with them.

const (
	// evenClass is a DeviceClass that selects the GPUs with an even index.
	evenClass = "even.example.com"
	// migResource is the resource of MIG devices in a world with mixedMIG.
	migResource = "nvidia.com/mig-1g.10gb"
	// stopTime is how long the kubelet takes to stop a slave pod with a claim, and to have it unprepared.
	stopTime = 2 * time.Second
)

func inClass(g device.GPU, class string) bool { return class != evenClass || g.Index%2 == 0 }

func (w *world) resourceOf(g device.GPU) string {
	if w.mixedMIG && g.IsMIG() {
		return migResource
	}
	return reserve.Resource
}

// listed returns the GPUs that the kubelet lists for a slave pod.
func (s *slave) listed() []device.GPU {
	if s.DeviceClass == "" && s.Ended == "" {
		return s.gpus
	}
	return s.prepared
}

// switchKind replaces the device plugin with the DRA driver, or the reverse.
func (w *world) switchKind() {
	w.usesDRA, w.hasUsedDRA = !w.usesDRA, true
	delete(w.down, draDriver)
	w.announce()
}

// deleteClaim removes a claim despite its finalizer.
func (w *world) deleteClaim(s *slave) {
	delete(w.claims, s.Name)
	w.announce()
}

// runDRA does what the scheduler, the kubelet, the driver, the garbage collector and the Pool's own checks do in the background.
func (w *world) runDRA() (changed bool) {
	if !w.hasUsedDRA {
		return false
	}
	for _, s := range w.slaveList() {
		otherKind := (s.DeviceClass != "") != w.usesDRA
		switch _, claimed := w.claims[s.Name]; {
		case !s.stopsAt.IsZero() && !time.Now().Before(s.stopsAt) && !w.down[draDriver]:
			delete(w.slaves, s.Name)
		case s.Ended == "" && (otherKind || s.DeviceClass != "" && !claimed && !s.awaitsClaim):
			// The scheduler no longer counts the pod's GPUs, but the pod still runs, so the kubelet lists them.
			for _, g := range s.gpus {
				w.window[g.UUID] = true
			}
			s.prepared, s.gpus, s.Ended = s.listed(), nil, "it no longer reserves its GPUs"
			if otherKind {
				w.detectedDRA = w.usesDRA
			}
		default:
			continue
		}
		changed = true
	}
	for name := range w.claims {
		if w.slaves[name] == nil {
			delete(w.claims, name)
		}
	}
	for _, s := range w.slaveList() {
		changed = w.allocateClaim(s) || changed
		if w.canPrepare(s) { // no watch reports this
			s.prepared = s.gpus
		}
	}
	return changed
}

func (w *world) allocateClaim(s *slave) bool {
	claim, claimed := w.claims[s.Name]
	if !claimed || s.Admitted || !s.IsLive() || w.noRoom || w.down[draDriver] {
		return false
	}
	free := where(w.free(), func(g device.GPU) bool { return slices.Contains(claim.Among, g.UUID) && inClass(g, s.DeviceClass) })
	if len(free) >= claim.Count {
		s.Admitted, s.admittedAt, s.gpus = true, time.Now(), free[:claim.Count]
	}
	return s.Admitted
}

func (w *world) canPrepare(s *slave) bool {
	if s.DeviceClass == "" || !s.Admitted || !s.IsLive() || len(s.prepared) > 0 || w.down[draDriver] || w.down[preparing] || time.Since(s.admittedAt) < w.slow[preparing] {
		return false
	}
	// The driver prepares a device for one claim at a time.
	return !slices.ContainsFunc(w.slaveList(), func(other *slave) bool {
		return other.DeviceClass != "" && slices.ContainsFunc(other.prepared, func(g device.GPU) bool { return hasGPU(s.gpus, g) })
	})
}

// terminate reports whether a deleted slave pod has to stay until the driver has unprepared its claim.
// On a node that has changed to the device plugin no driver ever would, so the Pool has to force-delete the pod there.
func (w *world) terminate(s *slave) bool {
	if s == nil || s.DeviceClass == "" || len(s.prepared) == 0 || !w.usesDRA {
		return false
	}
	if s.stopsAt.IsZero() {
		s.Evicted, s.Deadline, s.stopsAt = cmp.Or(s.Evicted, time.Now()), time.Now().Add(time.Second), time.Now().Add(stopTime)
	}
	return true
}

// await reports whether done, which is called under the lock, became true within the timeout.
func (w *world) await(ctx context.Context, timeout time.Duration, done func() bool) bool {
	for deadline := time.Now().Add(timeout); ; {
		w.mu.Lock()
		w.expire()
		isDone, crashed := done(), w.crashed
		w.mu.Unlock()
		if isDone || crashed || !time.Now().Before(deadline) {
			return isDone
		}
		select {
		case <-time.After(500 * time.Millisecond):
		case <-ctx.Done():
			return false
		}
	}
}

func (w *world) DeviceClass(spec reserve.Spec) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case !w.detectedDRA:
		return ""
	case spec.DeviceClass != "" && spec.DeviceClass != reserve.AnyClass:
		return spec.DeviceClass
	case spec.Resource == migResource:
		return dra.MIGClass
	}
	return dra.GPUClass
}

func (w *world) CanPreempt() bool { return w.DeviceClass(reserve.Spec{}) == "" }

// createClaimingSlave makes two calls, so that a fault can come between the pod and its claim.
func (w *world) createClaimingSlave(ctx context.Context, spec reserve.Spec, class string, selection reserve.Selection) (name string, err error) {
	var s *slave
	err = w.callWithin(ctx, apiServer, func() error {
		if w.cordoned {
			return api.Errorf(api.ErrDenied, "the node is cordoned")
		}
		s = w.newSlave(spec, selection.Count)
		name, s.DeviceClass, s.Placeholder, s.awaitsClaim = s.Name, class, !spec.Target.Complete(), true
		w.announce()
		return nil
	})
	if err == nil {
		err = w.callWithin(ctx, apiServer, func() error {
			w.claims[name] = selection
			w.claimCreates++
			w.announce()
			return nil
		})
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if s != nil {
		s.awaitsClaim = false
	}
	return name, err
}

func (w *world) CreateClaimingSlaves(ctx context.Context, spec reserve.Spec, selections []reserve.Selection, confirm func() error) (made []reserve.Reservation, err error) {
	if confirm != nil {
		if err := confirm(); err != nil {
			return nil, err
		}
	}
	class := cmp.Or(w.DeviceClass(spec), dra.GPUClass)
	if err := w.awaitScheduler(ctx); err != nil {
		return nil, err
	}
	for _, selection := range selections {
		name, err := w.createClaimingSlave(ctx, spec, class, selection)
		if name != "" {
			made = append(made, reserve.Reservation{Slave: name})
		}
		if err != nil {
			return made, err
		}
	}
	defer func() { // after an error, the slave pods that did succeed have their devices too
		w.mu.Lock()
		defer w.mu.Unlock()
		for i, r := range made {
			if s := w.slaves[r.Slave]; err != nil && s != nil && s.IsLive() && !w.crashed && !w.down[kubelet] {
				made[i].DeviceIDs = uuids(s.prepared)
			}
		}
	}()
	// allOrEnded is true once every slave pod is ready, or one of them never will be.
	allOrEnded := func(ready func(*slave) bool) func() bool {
		return func() bool {
			all := true
			for _, r := range made {
				s := w.slaves[r.Slave]
				if s == nil || !s.IsLive() {
					err = api.Errorf(api.ErrUnavailable, "slave pod %s ended before it could be used", r.Slave)
					return true
				}
				all = all && ready(s)
			}
			return all
		}
	}
	switch admitted := w.await(ctx, 3*time.Second, allOrEnded(func(s *slave) bool { return s.Admitted })); {
	case !admitted && ctx.Err() != nil:
		return made, api.Errorf(api.ErrUnavailable, "a slave pod was not admitted in time")
	case !admitted && class == evenClass:
		return made, api.Errorf(api.ErrInsufficient, "%w %s", reserve.ErrNotInClass, class)
	case !admitted:
		return made, api.Errorf(api.ErrInsufficient, "the slave pod is unschedulable")
	case !w.await(ctx, 20*time.Second, allOrEnded(func(s *slave) bool { return len(s.prepared) > 0 })):
		return made, api.Errorf(api.ErrUnavailable, "the DRA driver has not prepared the GPUs in time")
	case err != nil:
		return made, err
	}
	return made, w.callWithin(ctx, kubelet, func() error {
		for i, r := range made {
			s := w.slaves[r.Slave]
			if s == nil || !s.IsLive() {
				return api.Errorf(api.ErrUnavailable, "slave pod %s ended before it could be used", r.Slave)
			}
			made[i].DeviceIDs = uuids(s.prepared)
		}
		return nil
	})
}
