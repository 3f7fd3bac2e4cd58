package reconcile

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/cri"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// An orphan is a slave pod that the ledger does not know. It is usually left from an interrupted attach, and is deleted.
// But the ledger may have been lost, or restored from a backup. Then the orphan becomes an attachment again.

func orphans(state ledger.State, slaves map[string]reserve.Slave) (found []reserve.Slave) {
	for _, name := range subtract(slices.Sorted(maps.Keys(slaves)), state.Attachments.SlavePods()) {
		if !slaves[name].Placeholder { // those belong to the allocator
			found = append(found, slaves[name])
		}
	}
	return found
}

// knownSlaves returns the cached slave pods, or nil. Only a ledger that is being rebuilt cannot do without them.
func (r *Reconciler) knownSlaves(ctx context.Context) (map[string]reserve.Slave, error) {
	if !r.deps.Ledger.View().Rebuilding {
		slaves, _ := r.deps.Slaves.CachedSlaves()
		return slaves, nil
	}
	slaves, err := r.deps.Slaves.Slaves(ctx)
	if err != nil {
		return nil, api.Errorf(api.ErrUnavailable, "the ledger is new and has not been checked against the slave pods yet: %w", err)
	}
	return slaves, nil
}

// finishRebuild marks the ledger as complete once it accounts for every slave pod.
func (r *Reconciler) finishRebuild() {
	if !r.deps.Ledger.View().Rebuilding {
		return
	}
	if slaves, err := r.deps.Slaves.CachedSlaves(); err == nil && len(orphans(r.deps.Ledger.View(), slaves)) == 0 {
		r.deps.Ledger.Update(func(s *ledger.State) { s.Rebuilding = false })
	}
}

// AdoptOrphans adopts or deletes the containers' orphans before a request, so that the ledger has every GPU that they may have.
func (r *Reconciler) AdoptOrphans(ctx context.Context, targets ...target.Target) (err error) {
	if _, err := r.knownSlaves(ctx); err != nil {
		return err
	}
	// While the ledger is intact an orphan gives no access, so it must not hold up a request for the GPUs that do.
	// A ledger that was restored from a backup looks intact, and then the request misses what the background has not adopted yet.
	if state := r.deps.Ledger.View(); !state.Rebuilding && len(state.Attachments.Of(targets...)) > 0 {
		return nil
	}
	for _, t := range targets {
		if _, failure := r.adoptOrphans(ctx, t); failure != nil {
			err = errors.Join(err, api.Errorf(api.ErrUnavailable, "a slave pod of %v is not in the ledger, and could not be adopted or deleted yet: %w", t, failure))
		}
	}
	return err
}

func (r *Reconciler) adoptOrphans(ctx context.Context, t target.Target) (_ Result, err error) {
	// In this order: the allocator's slave pods are in the ledger by the time that it has stopped reserving.
	slaves, _ := r.deps.Slaves.CachedSlaves()
	reserving := r.deps.IsReserving(t)
	found := filter(orphans(r.deps.Ledger.View(), slaves), func(slave reserve.Slave) bool { return slave.Target == t })
	if len(found) > 0 && reserving {
		return requeueAfter(WaitPoll), nil
	}
	var unneeded []string
	for _, slave := range found {
		adopted, failure := r.adopt(ctx, slave)
		if err = errors.Join(err, failure); !adopted && failure == nil {
			unneeded = append(unneeded, slave.Name)
		}
	}
	if len(unneeded) > 0 {
		_, failure := r.deps.Slaves.Release(ctx, unneeded)
		err = errors.Join(err, failure)
	}
	return Result{}, err
}

// adopt reports whether the ledger has the slave pod afterwards.
func (r *Reconciler) adopt(ctx context.Context, slave reserve.Slave) (bool, error) {
	t := slave.Target
	if !slave.Admitted || slave.Ended != "" || !t.Complete() {
		return false, nil
	}
	allocations, err := r.deps.Slaves.Allocations(ctx)
	if err != nil {
		return false, err
	}
	unlock, err := r.locks.Lock(ctx, lockKey{t, grantLock})
	if err != nil {
		return false, err
	}
	defer unlock()
	state, ids := r.deps.Ledger.View(), allocations.Of(slave.Name)
	if slices.Contains(state.Attachments.SlavePods(), slave.Name) {
		return true, nil
	}
	if len(ids) == 0 && state.Rebuilding {
		return false, api.Errorf(api.ErrUnavailable, "the kubelet does not list the GPUs of slave pod %s: wait for the kubelet, or delete that pod", slave.Name)
	}
	if ids = slices.DeleteFunc(ids, state.Attachments.HasDevice); len(ids) == 0 {
		return false, nil
	}
	c, ref, err := r.findContainer(ctx, t, nil)
	running := err == nil
	if !running && !errors.Is(err, api.ErrNotFound) {
		return false, err
	}
	if !state.Rebuilding && (!running || c.Privileged) {
		return false, nil
	}
	list, err := r.attachmentsOf(ctx, slave, ids)
	if err != nil {
		return false, err
	}
	if !running {
		return true, r.recordAdopted(list, nil, true)
	}
	return r.adoptInto(ctx, c, ref, list)
}

// adoptInto adopts the attachments of a running container, if the ledger is being rebuilt or the container has access to them.
func (r *Reconciler) adoptInto(ctx context.Context, c cri.Container, ref container.Ref, list ledger.Attachments) (bool, error) {
	t, open := list[0].Target, false
	for _, a := range list {
		allowed, err := r.deps.Devices.Allowed(ref, a.GPU.Files)
		if err != nil {
			return false, err
		}
		open = open || !slices.Contains(allowed, false)
	}
	devices, state := r.presumedDevices(c, ref, list), r.deps.Ledger.View()
	grant, _ := state.GrantTo(t)
	// With an intact ledger, adopt only if the container has access that neither the runtime nor our grant explains.
	unexplained := func(d ledger.GrantedDevice) bool {
		return slices.Contains(list.GPUFiles(), d.File) && (grant.Container.ID != ref.ID || !grant.Allows(d.File))
	}
	if !state.Rebuilding && (!open || !slices.ContainsFunc(devices, unexplained)) {
		return false, nil
	}
	if err := r.recordContainer(ctx, t, ref); err != nil {
		return false, err
	}
	return true, r.recordAdopted(list, devices, open)
}

// recordAdopted adds attachments to the ledger. Without keepAttached they are revoked: the container has no access, but a process may hold them.
func (r *Reconciler) recordAdopted(list ledger.Attachments, devices []ledger.GrantedDevice, keepAttached bool) error {
	t := list[0].Target
	err := r.deps.Ledger.Commit(func(s *ledger.State) error {
		if s.Transition(ledger.OnAdopt, list, nil); !keepAttached {
			s.Revoke(list, ledger.Revocation{Reason: ledger.Undone, OnBusy: ledger.Wait}, r.deps.Uptime())
		}
		if grant, known := s.GrantTo(t); known {
			s.SetGrant(grant.With(devices))
		}
		return nil
	})
	if err == nil {
		r.deps.Events.Warning(t, "GPUAdopted", "the record of %v was rebuilt from slave pod %s", list, list[0].SlavePod)
	}
	return err
}

func (r *Reconciler) attachmentsOf(ctx context.Context, slave reserve.Slave, ids []string) (list ledger.Attachments, err error) {
	inventory, err := r.deps.Driver.Inventory()
	if err != nil {
		return nil, err
	}
	pod, err := r.deps.Pods.Pod(ctx, slave.Target)
	if err != nil {
		return nil, err
	}
	for _, id := range ids {
		gpu, err := device.Identify(inventory, id)
		if err != nil {
			return nil, err
		}
		list = append(list, ledger.Attachment{
			ID: ledger.NewID(), Node: slave.Node, Target: slave.Target, Gang: slave.Gang, Resource: slave.Resource,
			SlavePod: slave.Name, DeviceID: id, GPU: gpu, AttachedAt: slave.Created.UTC(), Labels: pod.Labels,
			Terms: slave.Terms, Lease: ledger.NewLease(slave.Terms.TTL, r.deps.Uptime()), // a whole new lease never ends early
		})
	}
	return list, nil
}

// presumedDevices returns the attachments' devices that the container did not get when it started:
// neither from the runtime, which lists them, nor from NVIDIA's legacy hook, which mounts them.
func (r *Reconciler) presumedDevices(c cri.Container, ref container.Ref, list ledger.Attachments) (devices []ledger.GrantedDevice) {
	if c.Privileged {
		return nil
	}
	files := list.DeviceFiles()
	states, err := r.deps.Devices.FileStates(ref, files) // a container must not keep a GPU by hiding its /dev
	for i, file := range files {
		if !slices.Contains(c.Devices, file.Number) && (err != nil || !states[i].IsBound()) {
			devices = append(devices, ledger.GrantedDevice{File: file, Rule: true, Created: true})
		}
	}
	return devices
}
