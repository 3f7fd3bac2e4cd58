package allocate

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

const (
	// LostRetryLimit is the longest pause between attempts to reserve a GPU whose slave pod was lost.
	LostRetryLimit = 10 * time.Second
	pruneInterval  = 15 * time.Second
)

// runLost reserves GPUs again whose slave pods were lost, until ctx ends.
func (a *Allocator) runLost(ctx context.Context) {
	var tried ledger.Attachments
	var backoff wait.Backoff
	var retry <-chan time.Time
	var reported string
	for prune := time.Tick(pruneInterval); ; {
		changed := a.deps.Ledger.Changed()
		lost := lostAttachments(a.deps.Ledger.View().Attachments)
		if !lost.All(tried.Has) {
			backoff, retry, reported = wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Steps: math.MaxInt, Cap: LostRetryLimit}, nil, ""
		}
		if tried = lost; len(lost) > 0 && retry == nil {
			err := a.ReserveLost(ctx)
			if err != nil && err.Error() != reported && ctx.Err() == nil {
				reported = err.Error()
				a.deps.Log.Warn("a GPU cannot be reserved again yet", "error", err)
			}
			retry = time.After(backoff.Step())
			tried = lostAttachments(a.deps.Ledger.View().Attachments).Where(lost.Has)
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-retry:
			retry = nil
		case <-prune:
			a.PruneQueue()
		}
	}
}

// lostAttachments returns those that have no slave pod, although their container still wants the GPU or may still hold it.
func lostAttachments(all ledger.Attachments) ledger.Attachments {
	return all.In(ledger.Attached, ledger.Revoking).Where(func(a ledger.Attachment) bool {
		return !a.IsReserved() && a.Revocation.Reason != ledger.Taken
	})
}

// ReserveLost makes one attempt for each GPU whose slave pod was lost. It needs neither the driver nor the disk.
func (a *Allocator) ReserveLost(ctx context.Context) (err error) {
	// A slave pod names its target, gang and resource.
	for _, group := range lostAttachments(a.deps.Ledger.View().Attachments).GroupBy(func(a ledger.Attachment) string {
		return a.Target.PodUID + " " + a.Target.Container + " " + a.Gang + " " + a.Resource
	}) {
		err = errors.Join(err, a.reserveAgain(ctx, group))
	}
	return err
}

// reserveAgain gets as many of the very same GPUs as it can. It goes before every other request.
func (a *Allocator) reserveAgain(ctx context.Context, lost ledger.Attachments) error {
	t := lost[0].Target
	pod, err := a.deps.Pods.Pod(ctx, t)
	if err != nil || pod.Finished { // the reconciler releases what a finished pod had
		return err
	}
	e := entry{QueueEntry: ledger.QueueEntry{Request: ledger.NewID(), Resource: lost[0].Resource, Count: len(lost)}, target: t, selective: true}
	a.queue.put(e)
	defer a.queue.remove(func(other entry) bool { return other.Request == e.Request })
	if err := a.awaitTurn(ctx, e); err != nil {
		return err
	}
	e.state = reserving
	a.queue.put(e)

	node, err := a.readDevices(ctx)
	if err == nil {
		node.allocations, err = a.deps.Pods.Active(ctx, node.allocations)
	}
	if lost = lostAttachments(a.deps.Ledger.View().Attachments).Where(lost.Has); err != nil || len(lost) == 0 {
		return err
	}
	req := reserve.Request{
		Spec: specFor(lost[0], pod, reserve.AnyClass), Free: unallocated(idsOf(node.allocatable, e.Resource), node.allocations),
		Selective: true, Partial: true,
	}
	for _, old := range lost {
		req.Wants = append(req.Wants, func(id string) bool {
			// Any replica of the GPU will do, unless another attachment has it.
			return old.GPU.Is(id) && (id == old.DeviceID || !device.IsReplica(id) || !a.deps.Ledger.View().Attachments.HasDevice(id))
		})
	}
	if !slices.ContainsFunc(req.Wants, func(accepts func(string) bool) bool { return slices.ContainsFunc(req.Free, accepts) }) {
		return api.Errorf(api.ErrUnavailable, "the kubelet does not have %v free", lost)
	}
	result, err := a.deps.Reserver.Reserve(ctx, req)
	if len(result.Slaves) == 0 {
		return err
	}
	a.deps.Ledger.Update(func(s *ledger.State) {
		stillLost := lostAttachments(s.Attachments)
		for i, d := range result.Devices {
			if d.Slave != "" && stillLost.Has(lost[i]) {
				s.Edit(lost[i:i+1], func(a *ledger.Attachment) { a.SlavePod, a.DeviceID = d.Slave, d.ID })
			}
		}
	})
	a.releaseUnused(ctx, t, result.Slaves)
	return err
}
