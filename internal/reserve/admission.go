package reserve

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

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

// awaitAdmission waits until the kubelet has admitted every pod, and fails as soon as one of them will not be admitted.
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

func endedEarly(name string, s Slave) error {
	return api.Errorf(api.ErrUnavailable, "slave pod %s ended before it could be used (%s): retry", name, cmp.Or(s.Ended, "it was deleted"))
}
