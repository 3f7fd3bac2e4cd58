package reconcile

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Release gives the scheduler those of a container's GPUs in list that are in the phase Releasing, and forgets their attachments.
// It also removes from the container what no attachment needs any more.
func (r *Reconciler) Release(ctx context.Context, t target.Target, list ledger.Attachments) (Result, error) {
	err := r.release(ctx, t, list)
	return Result{Warnings: r.takeCleanupWarnings(t)}, err
}

func (r *Reconciler) releaseInBackground(ctx context.Context, t target.Target) (Result, error) {
	return Result{}, r.release(ctx, t, r.withoutRequest(t))
}

func (r *Reconciler) release(ctx context.Context, t target.Target, list ledger.Attachments) error {
	state := r.deps.Ledger.View()
	owners := state.Attachments.Where(ledger.Attachment.OwnsGPU)
	// A GPU of a gang waits for the others in its slave pod.
	releasable := state.Attachments.Of(t).In(ledger.Releasing).Where(list.Has).Except(func(a ledger.Attachment) bool {
		return a.IsMoveSource() || slices.Contains(owners.Of(t).SlavePods(), a.SlavePod)
	})
	if len(releasable) == 0 {
		// An attach that got no GPU leaves a grant. During a rebuild, the container may have a GPU that is not adopted yet.
		if _, known := state.GrantTo(t); known && len(state.Attachments.Of(t)) == 0 && !state.Rebuilding {
			return r.cleanUp(ctx, t)
		}
		return nil
	}
	// The destination of a failed move leaves the slave pod to its source.
	forQueue, undeleted, err := r.deleteSlaves(ctx, subtract(releasable.SlavePods(), owners.SlavePods()))
	err = errors.Join(err, r.cleanUp(ctx, t))
	r.forget(releasable.Except(func(a ledger.Attachment) bool { return slices.Contains(undeleted, a.SlavePod) }), forQueue)
	return err
}

// deleteSlaves returns the slave pods that were kept for waiting requests, and those that could not be deleted.
func (r *Reconciler) deleteSlaves(ctx context.Context, names []string) (forQueue, undeleted []string, err error) {
	// After a crash, a ledger that still said attached would take the GPU from the scheduler again. This write also
	// makes the chargeback records. A full disk must not keep GPUs reserved, and the ledger's own writer reports it.
	_ = r.deps.Ledger.Sync()
	// Another release may have finished meanwhile, and a slave pod that it kept for the queue is no longer ours to delete.
	all := r.deps.Ledger.View().Attachments
	names = filter(names, func(name string) bool { return slices.Contains(all.In(ledger.Releasing).SlavePods(), name) })
	forQueue = r.deps.KeepForQueue(ctx, names)
	if names = subtract(names, forQueue); len(names) == 0 {
		return forQueue, nil, nil
	}
	async.ReportProgress(ctx, "waiting for "+advice.CountOf(len(names), "slave pod")+" to go")
	released, err := r.deps.Slaves.Release(ctx, names)
	return forQueue, subtract(names, released), err
}

func (r *Reconciler) forget(list ledger.Attachments, forQueue []string) {
	if len(list) == 0 {
		return
	}
	r.deps.Ledger.Update(func(s *ledger.State) { list = s.Transition(ledger.OnForget, list, nil) })
	for _, a := range list.Except(ledger.Attachment.IsMoveDestination) {
		switch {
		case a.Revocation.Reason == ledger.Moved:
			r.deps.Events.Normal(a.Target, "GPUDetached", "%s was moved to another container", a.GPU.UUID)
		case slices.Contains(forQueue, a.SlavePod):
			r.deps.Events.Normal(a.Target, "GPUDetached", "%s goes to a waiting request: %s", a.GPU.UUID, a.Revocation.Reason.Explain())
		default:
			r.deps.Events.Normal(a.Target, "GPUDetached", "%s is back with the scheduler: %s", a.GPU.UUID, a.Revocation.Reason.Explain())
		}
	}
}

// cleanUp removes the control files, mounts and driver files that the container no longer needs. None of them gives access
// to a GPU. The ledger does not list mounts and driver files: a container may have them for as long as it has a grant.
func (r *Reconciler) cleanUp(ctx context.Context, t target.Target) error {
	unlock, err := r.locks.Lock(ctx, lockKey{t, grantLock})
	if err != nil {
		return err
	}
	defer unlock()
	ref, known := r.Observer.ref(t)
	if !known {
		return nil
	}
	list := r.attachments(t)
	last := !list.Any(ledger.Attachment.OwnsGPU) && len(list.In(ledger.Reserving)) == 0
	filesRemoved := func() error { return nil }
	if last {
		r.statusOf(t).filesChecked, filesRemoved = time.Time{}, r.deps.Files.Remove(ref)
	}
	_, revokeErr := r.revoke(ctx, t)

	// The container controls its mounts and files, so these failures must not keep a GPU reserved.
	staying := list.In(ledger.Granting, ledger.Attached, ledger.Revoking)
	if err = r.deps.Devices.Uncover(ref, staying.DeviceFiles()); len(staying) == 0 {
		err = errors.Join(err, r.deps.Devices.UnmountDriverProc(ref))
	}
	if err != nil {
		r.addCleanupWarning(t, api.WarnNodeLeft, "a mount may stay in %v until it restarts, and gives no access: %s", t, advice.OneLine(err))
	}
	if err := filesRemoved(); err != nil {
		r.addCleanupWarning(t, api.WarnFilesLeft, "the driver's files stay in %v until it restarts: %s", t, advice.OneLine(err))
	}
	if grant, _ := r.deps.Ledger.View().GrantTo(t); last && len(grant.Devices) == 0 {
		r.deps.Ledger.Update(func(s *ledger.State) { s.ForgetGrant(t) })
	}
	return revokeErr
}
