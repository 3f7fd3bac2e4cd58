package reconcile

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/expiry"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// The steps in this file ask the cluster whether there is a cause to take a GPU back. They only record it, and revoke acts on it.

const (
	// NodeDrainSkew is how much later than its slave pod `kubectl drain` may evict the target.
	NodeDrainSkew = time.Second
	// StoppedPodPoll is the time between questions about a pod whose container stays down.
	StoppedPodPoll = 2 * time.Second
)

// checkEviction decides what the graceful deletion of a slave pod means.
func (r *Reconciler) checkEviction(ctx context.Context, t target.Target) (result Result, err error) {
	list := r.reserved(t)
	slaves, _ := r.deps.Slaves.CachedSlaves() // while they are unknown, none is evicted
	if list = list.Where(func(a ledger.Attachment) bool { return isEvicted(a, slaves[a.SlavePod]) }); len(list) == 0 {
		return result, nil
	}
	pod, podErr := r.deps.Pods.Pod(ctx, t)
	for _, a := range list {
		slave, nodeGone, failure := slaves[a.SlavePod], false, podErr
		// A target that is terminating too gets its whole grace period, undisturbed. The slave pod outlasts that.
		wait := a.Phase == ledger.Attached && (pod.Terminating || time.Since(slave.Evicted) < NodeDrainSkew)
		if !wait && failure == nil {
			nodeGone, failure = r.deps.Slaves.OwnerGone(ctx, slave)
		}
		switch err = errors.Join(err, failure); {
		case nodeGone: // this is garbage collection and no eviction, so the GPU is reserved again
			r.loseReservation(sharingSlave(list, a), "its Node object was deleted")
		case wait || failure != nil && a.Phase == ledger.Attached:
			result = requeueAfter(WaitPoll)
		case podErr != nil:
			r.reclaim(a, min(expiry.Grace, timeToReclaim(slave)))
		default: // `kubectl drain` may evict the target later, so its holders get the time that its own eviction would give them
			r.reclaim(a, min(pod.Grace, timeToReclaim(slave)))
		}
	}
	return result, err
}

// checkOwner notices that the kubelet has given one of the container's GPUs to another pod.
// It asks often about a GPU that has lost its slave pod, and about the others once for each periodic sync.
func (r *Reconciler) checkOwner(ctx context.Context, t target.Target) (result Result, err error) {
	list := r.attachments(t).In(ledger.Granting, ledger.Attached, ledger.Revoking).Where(func(a ledger.Attachment) bool {
		return a.Revocation.Reason != ledger.Taken && !device.IsReplica(a.DeviceID) // a replica is shared on purpose
	})
	if len(list) == 0 {
		return result, nil
	}
	status, round, ask := r.statusOf(t), r.resyncs.Load()+1, r.sharedAllocations
	if !list.All(ledger.Attachment.IsReserved) {
		result, ask = requeueAfter(WaitPoll), r.deps.Slaves.Allocations
	} else if status.ownerChecked == round {
		return result, nil
	}
	allocations, err := ask(ctx)
	if err != nil {
		return result, err
	}
	status.ownerChecked = round
	for _, a := range list {
		if slices.Contains(allocations.Of(a.SlavePod), a.DeviceID) {
			continue
		}
		// Another slave pod is no conflict: the allocator gives nobody a GPU that the ledger has here.
		otherPods, checkErr := r.deps.Pods.Active(ctx, filter(allocations, func(b reserve.Allocation) bool { return a.GPU.Is(b.DeviceID) && b.Slave() == "" }))
		switch {
		case len(otherPods) == 0:
		case checkErr == nil && slices.ContainsFunc(otherPods, func(b reserve.Allocation) bool { return !b.Unconfirmed }):
			if !r.startRevoking(ledger.Attachments{a}, ledger.Revocation{Reason: ledger.Taken, OnBusy: ledger.Kill}) {
				result, status.ownerChecked = requeueAfter(HolderPoll), 0
				continue
			}
			r.deps.Events.Warning(t, "GPUTaken", "%s lost its reservation and went to another pod: processes that hold it are killed", a.GPU.UUID)
		case a.IsReserved(): // this is enough to revoke, but not to kill
			r.loseReservation(ledger.Attachments{a}, "the kubelet lists the GPU for another pod")
		}
	}
	return result, nil
}

// sharedAllocations lets the containers of one periodic sync share a call to the kubelet. A caller joins only a call that began
// with the same slave pods in the ledger, because an answer from before a reservation can still list the GPU's previous pod.
func (r *Reconciler) sharedAllocations(ctx context.Context) (reserve.Allocations, error) {
	key := strings.Join(r.deps.Ledger.View().Attachments.SlavePods(), " ")
	allocations, err, _ := r.kubeletCalls.Do(key, func() (any, error) { return r.deps.Slaves.Allocations(ctx) })
	return allocations.(reserve.Allocations), err
}

// checkPod frees the GPUs of a container that will not run again. Only the API server can say that: a stopped container may restart.
func (r *Reconciler) checkPod(ctx context.Context, t target.Target) (Result, error) {
	attached := r.attachments(t).In(ledger.Attached)
	if len(attached) == 0 {
		return Result{}, nil
	}
	if running, err := r.Observer.isTargetRunning(t); running || err != nil {
		return Result{}, err
	}
	switch pod, err := r.deps.Pods.Pod(ctx, t); {
	case pod.Finished || slices.Contains(pod.Done, t.Container):
		r.startRevoking(attached, ledger.Revocation{Reason: ledger.PodEnded, OnBusy: ledger.Wait})
		return Result{}, nil
	case err != nil || pod.Terminating:
		return requeueAfter(WaitPoll), err
	}
	return requeueAfter(StoppedPodPoll), nil
}
