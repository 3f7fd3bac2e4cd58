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

const (
	// prepareTimeout is how long the DRA driver may take to prepare the claim of a slave pod that the kubelet has admitted.
	prepareTimeout = 20 * time.Second
	// prepareRetry is the time between two attempts of the kubelet, which would otherwise be over a minute.
	prepareRetry = time.Second
)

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
	for backoff, retried := newPrepareBackoff(), time.Now(); ; {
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
		if time.Since(retried) > prepareRetry {
			for _, slave := range waiting {
				p.retryPrepare(ctx, slave)
			}
			retried = time.Now()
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

// retryPrepare makes the kubelet try again to prepare a slave pod's claim, as it does after any change to a pod's annotations.
func (p *Pool) retryPrepare(ctx context.Context, slave string) {
	if client, _, err := p.cluster.Connect(ctx); err == nil {
		patch := map[string]any{"metadata": map[string]any{"annotations": map[string]any{retriedKey: time.Now().UTC().Format(time.RFC3339Nano)}}}
		_ = client.Patch(ctx, slavesPath+kube.Path(slave), patch, nil) // the caller keeps waiting, and reports that the claim was not prepared
	}
}
