package reconcile

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/expiry"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// revoke takes access away. It notices leases and reservations that have ended, and then denies
// every device that the ledger does not call for. It must never wait for the disk, the API server, the kubelet or the driver.
func (r *Reconciler) revoke(ctx context.Context, t target.Target) (Result, error) {
	result := r.checkSlaves(t).Merge(r.expireLeases(t))
	unlock, err := r.locks.Lock(ctx, lockKey{t, accessLock})
	if err != nil {
		return result, err
	}
	defer unlock()
	r.updateMajors(t)
	state := r.deps.Ledger.View()
	grant, _ := state.GrantTo(t)
	return result, r.deny(grant.Without(wantedFiles(state.Attachments.Of(t))))
}

// wantedFiles returns the device files that a container with these attachments should have.
// The control files stay while a GPU is being revoked, since its holders need them to shut down cleanly. A detach without
// force has found no holder, and is cancelled if one appears. So it revokes everything at once, which saves a call to systemd.
// If it is forced later, the control files do not come back, and a holder has only the descriptors that it already had open.
func wantedFiles(list ledger.Attachments) []device.File {
	mayBeHeld := list.In(ledger.Granting, ledger.Attached, ledger.Revoking).Except(func(a ledger.Attachment) bool {
		return a.IsCancellable() && a.Revocation.Reason == ledger.Detached
	})
	return append(usable(list).GPUFiles(), mayBeHeld.ControlFiles()...)
}

// usable returns the attachments whose GPU the container may open.
func usable(list ledger.Attachments) ledger.Attachments {
	return list.In(ledger.Granting, ledger.Attached).Where(ledger.Attachment.IsReserved)
}

// deny is the only function that takes access away. The caller holds accessLock.
func (r *Reconciler) deny(unwanted ledger.Grant) error {
	if len(unwanted.Devices) == 0 {
		return nil
	}
	t, ref := unwanted.Target, container.Ref(unwanted.Container)
	if err := r.deps.Devices.Deny(ref, unwanted.Rules()); err != nil {
		return err
	}
	// The container controls its /dev, so a failure here must not keep the GPU reserved.
	if err := r.deps.Devices.RemoveFiles(ref, unwanted.Files()); err != nil {
		r.addCleanupWarning(t, api.WarnNodeLeft, "a device file stays in %v, where it opens nothing: %s", t, advice.OneLine(err))
	}
	r.deps.Ledger.Update(func(s *ledger.State) {
		if grant, known := s.GrantTo(t); known {
			s.SetGrant(grant.Without(append(unwanted.Rules(), unwanted.Files()...)))
		}
	})
	return nil
}

// checkSlaves notices slave pods that are gone, and evictions that are about to run out.
func (r *Reconciler) checkSlaves(t target.Target) (result Result) {
	// In this order: a slave pod is in the cache before it is in the ledger.
	list := r.reserved(t)
	slaves, err := r.deps.Slaves.CachedSlaves()
	if err != nil {
		return result // status reports it, and the watch wakes us when it is back
	}
	for _, a := range list {
		switch slave, listed := slaves[a.SlavePod]; {
		case !listed || slave.Ended != "":
			r.loseReservation(sharingSlave(list, a), cmp.Or(slave.Ended, "it was deleted"))
		case slave.Evicted.IsZero():
		case timeToReclaim(slave) > 0:
			result = result.Merge(requeueAfter(timeToReclaim(slave)))
		case isEvicted(a, slave):
			r.reclaim(a, 0)
		case a.Revocation.KillAt.IsZero() || time.Until(a.Revocation.KillAt) > 0: // the grace period started late
			r.edit(ledger.Attachments{a}, func(a *ledger.Attachment) { a.Revocation.KillAt = time.Now() })
		}
	}
	return result
}

// reserved returns the container's attachments that depend on a slave pod.
func (r *Reconciler) reserved(t target.Target) ledger.Attachments {
	return r.attachments(t).In(ledger.Granting, ledger.Attached, ledger.Revoking).Where(ledger.Attachment.IsReserved)
}

// sharingSlave returns the attachments that have a's slave pod. A gang must lose it in one update, or it would be reserved again in pieces.
func sharingSlave(list ledger.Attachments, a ledger.Attachment) ledger.Attachments {
	return list.Where(func(b ledger.Attachment) bool { return b.SlavePod == a.SlavePod })
}

// loseReservation records that one slave pod no longer holds these GPUs. That revokes them until the allocator has reserved them again.
func (r *Reconciler) loseReservation(list ledger.Attachments, why string) {
	var lost ledger.Attachments
	r.deps.Ledger.Update(func(s *ledger.State) {
		lost = sharingSlave(s.Attachments.Where(list.Has), list[0])
		// The source of a move shares the pod. If it kept the name, nothing would delete a pod that has ended but still exists.
		sources := sharingSlave(s.Attachments.In(ledger.Releasing).Where(ledger.Attachment.IsMoveSource), list[0])
		s.Edit(append(sources, lost...), func(a *ledger.Attachment) { a.SlavePod = "" })
	})
	for _, a := range lost.In(ledger.Attached) {
		r.deps.Events.Warning(a.Target, "GPUReservationLost", "slave pod %s no longer reserves %s (%s): the GPU cannot be opened until it is reserved again", a.SlavePod, a.GPU.UUID, why)
	}
}

// ReclaimMargin is the time for killing holders before an evicted slave pod's reservation runs out.
const ReclaimMargin = 3 * time.Second

// isEvicted reports whether a's slave pod is being deleted gracefully, and the daemon has not acted on that yet.
func isEvicted(a ledger.Attachment, slave reserve.Slave) bool {
	return !slave.Evicted.IsZero() && a.Revocation.Reason != ledger.Reclaimed && a.Revocation.Reason != ledger.Taken
}

func timeToReclaim(slave reserve.Slave) time.Duration {
	return time.Until(slave.Deadline) - ReclaimMargin
}

// reclaim takes back the GPU of an evicted slave pod, before the eviction lets another pod have it.
func (r *Reconciler) reclaim(a ledger.Attachment, grace time.Duration) {
	how := a.Revocation.KillWithin(api.Duration(max(0, grace)))
	how.Reason = ledger.Reclaimed
	if r.startRevoking(ledger.Attachments{a}, how) {
		r.deps.Events.Warning(a.Target, "GPUReclaimed", "slave pod %s was evicted: %s is taken back, and processes that hold it are ended", a.SlavePod, a.GPU.UUID)
	}
}

// startRevoking moves attachments to Revoking, and reports whether it moved any. It skips those that have changed since
// the caller read them: that change runs the caller's step again.
func (r *Reconciler) startRevoking(list ledger.Attachments, how ledger.Revocation) (started bool) {
	r.deps.Ledger.Update(func(s *ledger.State) {
		started = len(s.Revoke(s.Attachments.Unchanged(list), how, r.deps.Uptime())) > 0
	})
	return started
}

// expireLeases starts a forced detach of the GPUs whose lease is over.
func (r *Reconciler) expireLeases(t target.Target) Result {
	over, next := expiry.Expired(r.attachments(t), r.deps.Uptime())
	if len(over) == 0 {
		return requeueAfter(next)
	}
	r.deps.Ledger.Update(func(s *ledger.State) {
		over, _ = expiry.Expired(s.Attachments.Of(t), r.deps.Uptime()) // a renewal may have come in between
		s.Revoke(over, ledger.Revocation{Reason: ledger.Expired, OnBusy: ledger.Kill, Grace: api.Duration(expiry.Grace)}, r.deps.Uptime())
	})
	if len(over) > 0 {
		r.deps.Events.Warning(t, "GPULeaseEnded", "the lease of %v is over: it is taken back, and processes that hold it are ended", over)
	}
	return requeueAfter(next)
}

// updateMajors updates the attachments' device numbers after a kernel module was loaded or unloaded.
// No attachment then calls for the old numbers, so they are revoked, and the step grant gives the new ones.
func (r *Reconciler) updateMajors(t target.Target) {
	list := r.attachments(t).Where(func(a ledger.Attachment) bool { return len(a.GPU.Files) > 0 })
	if len(list) == 0 {
		return
	}
	table, err := r.deps.Driver.Majors()
	if err != nil {
		r.deps.Log.Debug("cannot check the device numbers", "error", err) // status reports a driver that cannot be read
		return
	}
	stale := list.Where(func(a ledger.Attachment) bool {
		_, changed := device.WithMajors(a.GPU, table)
		return changed
	})
	if len(stale) > 0 {
		r.deps.Log.Info("a kernel module was loaded or unloaded, so device numbers have changed", "target", t.String())
	}
	r.edit(stale, func(a *ledger.Attachment) { a.GPU, _ = device.WithMajors(a.GPU, table) })
}

// maxCleanupWarnings limits the warnings that are kept for a container that no request asks about.
const maxCleanupWarnings = 8

// addCleanupWarning keeps a warning for the next request. The step that found it may have run in the background.
func (r *Reconciler) addCleanupWarning(t target.Target, code, format string, args ...any) {
	status, w := r.statusOf(t), warning(code, format, args...)
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Contains(status.cleanupWarnings, w) {
		status.cleanupWarnings = append(status.cleanupWarnings[max(0, len(status.cleanupWarnings)+1-maxCleanupWarnings):], w)
	}
}

func (r *Reconciler) takeCleanupWarnings(t target.Target) (warnings []api.Warning) {
	status := r.statusOf(t)
	r.mu.Lock()
	defer r.mu.Unlock()
	warnings, status.cleanupWarnings = status.cleanupWarnings, nil
	return warnings
}

func warning(code, format string, args ...any) api.Warning {
	return api.Warning{Code: code, Message: fmt.Sprintf(format, args...)}
}
