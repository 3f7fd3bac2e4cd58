package reserve

import (
	"cmp"
	"context"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// prepareTimeout is how long the DRA driver may take to prepare the claim of a slave pod that the kubelet has admitted.
const prepareTimeout = 20 * time.Second

// newPrepareBackoff polls closely for the 50 ms or so that the driver needs, within the kubelet's limit of 100 calls a second.
func newPrepareBackoff() wait.Backoff {
	return wait.Backoff{Duration: 4 * time.Millisecond, Factor: 1.2, Cap: 250 * time.Millisecond, Steps: math.MaxInt}
}

// awaitPrepared fills in each reservation's devices. Admission is not enough here: the scheduler can allocate a device
// while the driver still has it prepared for a pod that was force-deleted, and whose processes still run.
func (p *Pool) awaitPrepared(ctx context.Context, reservations []Reservation, selections []Selection) error {
	if err := p.awaitAdmission(ctx, reservations); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, prepareTimeout)
	defer cancel()
	for backoff := newPrepareBackoff(); ; {
		allocations, err := p.Allocations(ctx)
		if err != nil {
			return err
		}
		slaves, _, _ := p.cache.read()
		var waiting []string
		for i, r := range reservations {
			if !slaves[r.Slave].IsLive() {
				return endedEarly(r.Slave, slaves[r.Slave])
			}
			if reservations[i].DeviceIDs = allocations.Of(r.Slave); len(reservations[i].DeviceIDs) != selections[i].Count {
				waiting = append(waiting, r.Slave)
			}
		}
		if len(waiting) == 0 {
			return nil
		}
		if !async.Sleep(ctx, backoff.Step()) {
			return api.Errorf(api.ErrUnavailable, "NVIDIA's DRA driver has not prepared the GPUs of slave pod %s in time: "+
				"see its log and `kubectl get events -n %s`, then retry", waiting[0], kube.SlaveNamespace)
		}
	}
}

func endedEarly(name string, s Slave) error {
	return api.Errorf(api.ErrUnavailable, "slave pod %s ended before it could be used (%s): retry", name, cmp.Or(s.Ended, "it was deleted"))
}
