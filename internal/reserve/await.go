package reserve

import (
	"cmp"
	"context"
	"errors"
	"math"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/api"
)

const (
	// admissionTimeout is how long the scheduler and the kubelet may take over a slave pod that has been created.
	admissionTimeout = 10 * time.Second
	// MaxPreemptionTime is how long a request without a deadline waits for the pods that were preempted for it.
	MaxPreemptionTime = 5 * time.Minute
	// schedulerLag is how long a pod may be unschedulable before we give up on it.
	// The scheduler can learn that a GPU is free a moment later than the kubelet does.
	schedulerLag = 400 * time.Millisecond
	// claimLag replaces schedulerLag for a pod with a claim. The kubelet frees a GPU before it reports that its pod has ended,
	// and a controller must then deallocate that pod's claim.
	claimLag = 3 * time.Second
)

// awaitDevices fills in each reservation's devices. It does not wait until the pods run,
// because the kubelet allocates their devices when it admits them.
func (p *Pool) awaitDevices(ctx context.Context, reservations []Reservation, gpusEach int) error {
	if err := p.awaitAdmission(ctx, reservations); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, admissionTimeout)
	defer cancel()
	return pollAllocations(ctx, p.Allocations, "the kubelet admitted a slave pod and gave it no GPU: check the device plugin, then retry", func(allocations Allocations) bool {
		for i := range reservations {
			if reservations[i].DeviceIDs = allocations.Of(reservations[i].Slave); len(reservations[i].DeviceIDs) != gpusEach {
				return false
			}
		}
		return true
	})
}

func (p *Pool) awaitAdmission(ctx context.Context, reservations []Reservation) error {
	ctx, cancel := context.WithTimeout(ctx, MaxPreemptionTime)
	defer cancel()
	timeout := time.AfterFunc(admissionTimeout, cancel)
	defer timeout.Stop()
	var refused <-chan time.Time
	var preempting bool
	seen := map[string]bool{}
	for {
		slaves, changed, broken := p.cache.read()
		waiting, reason, class, nominated := "", "", "", false
		for _, r := range reservations {
			s, listed := slaves[r.Slave]
			if s.Ended != "" || !s.Evicted.IsZero() || seen[r.Slave] && !listed {
				return endedEarly(r.Slave, s)
			}
			seen[r.Slave] = listed
			if !s.Admitted {
				waiting, reason, nominated = r.Slave, cmp.Or(s.Unschedulable, reason), nominated || s.Nominated
				class = cmp.Or(s.DeviceClass, class)
			}
		}
		if nominated { // the victims have their grace period
			timeout.Stop()
		} else if preempting {
			timeout.Reset(admissionTimeout)
		}
		preempting = nominated
		switch {
		case waiting == "":
			return nil
		case reason == "":
			refused = nil
		case refused == nil && strings.Contains(reason, noDevices):
			refused = time.After(claimLag)
		case refused == nil:
			refused = time.After(schedulerLag)
		}
		select {
		case <-changed:
		case <-refused:
			return unschedulable(reason, class)
		case <-ctx.Done():
			return cmp.Or(broken, api.Errorf(api.ErrUnavailable, "slave pod %s was not admitted in time: check the scheduler %q and the kubelet, then retry",
				waiting, p.options().SchedulerName))
		}
	}
}

// noDevices is what the scheduler says if no free device suits a claim.
const noDevices = "cannot allocate all claims"

// ErrNotInClass is wrapped by an error when GPUs are free, but perhaps none that the request's DeviceClass selects.
var ErrNotInClass = errors.New("the scheduler found too few free GPUs in the DeviceClass")

// unschedulable turns the scheduler's reason for not placing a slave pod into an error. class is that of its claim, if it has one.
func unschedulable(reason, class string) error {
	reason, _, _ = strings.Cut(reason, " preemption:") // the rest is about every node of the cluster
	if strings.Contains(reason, noDevices) && !isDriverClass(class) {
		return api.Errorf(api.ErrInsufficient, "%w %s: compare its selectors with `gpuhotplugctl gpus`, or choose another class", ErrNotInClass, class)
	}
	if strings.Contains(reason, "Insufficient "+vendorPrefix) || strings.Contains(reason, noDevices) {
		return api.Errorf(api.ErrInsufficient, "the scheduler has assigned the free GPUs to another pod (%s): see `gpuhotplugctl gpus`, then retry", reason)
	}
	return api.Errorf(api.ErrInsufficient, "the scheduler has no room for a slave pod (%s): make room on the node, then retry", reason)
}

// pollAllocations asks the kubelet until done returns true, which it usually does the first time.
// If ctx ends before that, the error has the message onTimeout.
func pollAllocations(ctx context.Context, list func(context.Context) (Allocations, error), onTimeout string, done func(Allocations) bool) error {
	backoff := wait.Backoff{Duration: 2 * time.Millisecond, Factor: 2, Cap: 500 * time.Millisecond, Steps: math.MaxInt}
	var listErr error
	err := backoff.DelayFunc().Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		var allocations Allocations
		allocations, listErr = list(ctx)
		return listErr == nil && done(allocations), listErr
	})
	if err != nil && listErr == nil {
		return api.Errorf(api.ErrUnavailable, "%s", onTimeout)
	}
	return err
}
