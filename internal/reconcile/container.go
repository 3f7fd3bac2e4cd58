package reconcile

import (
	"context"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/cri"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// This file finds the current run of a container, and checks that it can be given a GPU.

// Check fails unless the container runs and can be given GPUs and these device files. It changes nothing.
func (r *Reconciler) Check(ctx context.Context, t target.Target, files []device.File) (container.Ref, []api.Warning, error) {
	c, ref, err := r.findContainer(ctx, t, nil)
	if err != nil {
		return ref, nil, err
	}
	warnings := r.deps.Devices.Warnings(ref)
	if c.Privileged {
		warnings = append(warnings, notEnforced(t, "every GPU"))
	}
	if _, err = r.inspect(ref, nil); err == nil && len(files) > 0 {
		err = r.deps.Devices.CheckFiles(ref, files)
	}
	return ref, warnings, err
}

// prepareLimit is how long Prepare waits for another grant, and for the disk. Other requests may be waiting to reserve.
const prepareLimit = 100 * time.Millisecond

// Prepare fails for a container that cannot be handled, before anything is reserved for it.
// If the container lacks the driver's files, it also starts to inject them, which goes on while the slave pods are admitted. It gives no access.
func (r *Reconciler) Prepare(ctx context.Context, t target.Target) error {
	brief, cancel := context.WithTimeout(ctx, prepareLimit)
	defer cancel()
	unlock, err := r.locks.Lock(brief, lockKey{t, grantLock})
	if err != nil {
		return nil // the grant makes the same checks
	}
	defer unlock()
	ref, err := r.locate(ctx, t, nil)
	if err != nil {
		return err
	}
	r.deps.Devices.Prefetch(ref)
	grant, _ := r.deps.Ledger.View().GrantTo(t)
	if attached := r.attachments(t).In(ledger.Attached); len(grant.Devices) > 0 && len(attached) > 0 && attached[0].Waiting == "" {
		return nil // this run has been handled before
	}
	if _, err := r.inspect(ref, nil); err != nil {
		return err
	}
	if r.attachments(t).Any(ledger.Attachment.IsFromPod) {
		return nil // a container with on-demand GPUs gets the driver's files when it starts
	}
	// With the grant on disk, the files are removed after a crash.
	brief, cancel = context.WithTimeout(ctx, prepareLimit)
	defer cancel()
	if _, err = async.Call(brief, func() (any, error) { return nil, r.deps.Ledger.Sync() }); brief.Err() != nil {
		return nil // the grant injects them instead
	} else if err == nil {
		r.deps.Files.StartInject(ref)
	}
	return err
}

// locate returns the container's current run, and makes it the one that the ledger knows. It fails with [api.ErrNotFound]
// if the container is not running. starting is the run that the runtime is about to start, or nil. The caller holds grantLock.
func (r *Reconciler) locate(ctx context.Context, t target.Target, starting *cri.Container) (container.Ref, error) {
	old, _ := r.Observer.ref(t)
	if running, err := r.Observer.isTargetRunning(t); running || err != nil {
		return old, err
	}
	_, ref, err := r.findContainer(ctx, t, starting)
	if err != nil {
		return ref, err
	}
	if ref.ID == old.ID { // the runtime learns of an exit after the kernel
		return ref, notRunning(t)
	}
	return ref, r.recordContainer(ctx, t, ref)
}

func (r *Reconciler) findContainer(ctx context.Context, t target.Target, starting *cri.Container) (cri.Container, container.Ref, error) {
	if starting == nil {
		c, running, err := r.deps.Runtime.Running(ctx, t)
		if err == nil && !running {
			err = notRunning(t)
		}
		if err != nil {
			return c, container.Ref{}, err
		}
		starting = &c
	}
	ref, err := r.deps.Processes.Locate(starting.ID, starting.PID)
	return *starting, ref, err
}

func notRunning(t target.Target) error {
	return api.Errorf(api.ErrNotFound, "container %q of pod %s/%s is not running: wait until it is, then retry", t.Container, t.Namespace, t.Pod)
}

// recordContainer gives a new run of the container an empty grant. The caller holds grantLock.
func (r *Reconciler) recordContainer(ctx context.Context, t target.Target, ref container.Ref) error {
	unlock, err := r.locks.Lock(ctx, lockKey{t, accessLock})
	if err != nil {
		return err
	}
	defer unlock()
	old, known := r.deps.Ledger.View().GrantTo(t)
	if old.Container.ID == ref.ID {
		return nil
	}
	// The old run's cgroup can outlive its first process, and nothing would remember it after this. Its /dev is gone.
	old.Devices = slices.Clone(old.Devices)
	for i := range old.Devices {
		old.Devices[i].Created = false
	}
	if err := r.deny(old); err != nil {
		return err
	}
	r.deps.Ledger.Update(func(s *ledger.State) { s.SetGrant(ledger.Grant{Target: t, Container: ledger.Container(ref)}) })
	status := r.statusOf(t)
	status.restarted, status.filesChecked = known && len(r.attachments(t).In(ledger.Attached)) > 0, time.Time{}
	return nil
}
