package reserve

import (
	"cmp"
	"context"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// This file waits until the kubelet lists the devices of new slave pods. It does not wait until the pods run.

// prepareTimeout is how long the DRA driver may take to prepare the claim of a slave pod that the kubelet has admitted.
const prepareTimeout = 20 * time.Second

// awaitDevices fills in each reservation's devices. After an error, the reservations that did succeed have theirs.
//
// The device plugin's GPUs are allocated when the kubelet admits the pod. A claim must also be prepared, because the scheduler can
// allocate a device while the driver still has it prepared for a pod that was force-deleted, and whose processes still run.
func (p *Pool) awaitDevices(ctx context.Context, reservations []Reservation, selections []Selection) error {
	fillIn := func(allocations Allocations) (bool, error) {
		return p.fillInDevices(reservations, selections, allocations)
	}
	if err := p.awaitAdmission(ctx, reservations); err != nil {
		// The other pods may have their devices. Errors in finding those are ignored, since the caller gets the admission's error.
		if len(reservations) > 1 {
			allocations, _ := p.Allocations(ctx)
			_, _ = fillIn(allocations)
		}
		return err
	}
	timeout, onTimeout := admissionTimeout, "the kubelet admitted a slave pod and gave it no GPU: check the device plugin, then retry"
	if selections[0].Class != "" {
		timeout = prepareTimeout
		onTimeout = "NVIDIA's DRA driver has not prepared the GPUs of a slave pod in time: see its log and `kubectl get events -n " + kube.SlaveNamespace + "`, then retry"
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return p.pollAllocations(ctx, p.Allocations, onTimeout, fillIn)
}

// fillInDevices sets the devices of each reservation that is complete, and clears those of the others. It fails if a pod has ended.
func (p *Pool) fillInDevices(reservations []Reservation, selections []Selection, allocations Allocations) (allComplete bool, err error) {
	slaves, _, _ := p.cache.read()
	allComplete = true
	for i, r := range reservations {
		s, ids := slaves[r.Slave], allocations.Of(r.Slave)
		if !s.IsLive() {
			err = cmp.Or(err, endedEarly(r.Slave, s))
		}
		if !s.IsLive() || !s.Admitted || len(ids) != selections[i].Count {
			ids, allComplete = nil, false
		}
		reservations[i].DeviceIDs = ids
	}
	return allComplete, err
}

// pollAllocations asks the kubelet until check returns true or fails. If ctx ends before that, the error has the message onTimeout.
// With the device plugin, the first answer usually has what we wait for. With DRA, the kubelet's checkpoint says when to ask again.
func (p *Pool) pollAllocations(ctx context.Context, list func(context.Context) (Allocations, error), onTimeout string, check func(Allocations) (bool, error)) error {
	backoff := wait.Backoff{Duration: 2 * time.Millisecond, Factor: 2, Cap: 500 * time.Millisecond, Steps: math.MaxInt}
	if p.usesDRA.Load() {
		backoff.Duration = 30 * time.Millisecond // earlier calls would only slow the kubelet down
	}
	for {
		checkpointed := p.dra.Checkpointed()
		allocations, err := list(ctx)
		if err != nil {
			return err
		}
		if done, err := check(allocations); done || err != nil {
			return err
		}
		select {
		case <-checkpointed:
		case <-time.After(backoff.Step()):
		case <-ctx.Done():
			return api.Errorf(api.ErrUnavailable, "%s", onTimeout)
		}
	}
}
