package chaos

import (
	"context"
	"errors"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// draFaults returns the faults that only a node with DRA has.
func (r *run) draFaults() map[string]func() {
	return map[string]func(){
		"DRA driver restarted":  func() { r.restart(testnode.DRADriverUnit) },
		"DRA driver killed":     r.killDRADriver,
		"DRA driver down":       r.stopDRADriver,
		"ResourceSlice deleted": r.deleteSlices,
		"claim deleted":         r.deleteClaim,
		"preparing fails":       func() { r.disturbPreparing("9") },
		"preparing slow":        func() { r.disturbPreparing(pick(r.random, []string{"2000ms", "hang"})) },
	}
}

func (r *run) killDRADriver() {
	show := func(property string) string {
		return r.node.Exec("systemctl", "show", "--property", property, "--value", testnode.DRADriverUnit)
	}
	killed := show("InvocationID")
	r.node.Signal(testnode.DRADriverUnit, "KILL")
	r.node.Await("the DRA driver runs again", func() error {
		if show("InvocationID") == killed || show("ActiveState") != "active" {
			return errors.New("it does not")
		}
		return nil
	})
	r.node.AwaitReady()
}

func (r *run) stopDRADriver() {
	r.node.AwaitReady()
	r.node.Exec("systemctl", "stop", testnode.DRADriverUnit)
	r.outlastOutage()
}

func (r *run) deleteSlices() {
	r.node.AwaitReady()
	r.node.Exec("kubectl", "delete", "resourceslices", "--all", "--wait=false")
	r.outlastOutage() // A running driver would publish again only after 30 s.
}

// outlastOutage lets the operators run while no claim can be prepared, and then restarts the driver. Meanwhile a slave pod
// may be evicted, or the daemon killed, which then starts without knowing what kind of node it is on.
func (r *run) outlastOutage() {
	switch r.random.IntN(3) {
	case 0:
		r.evictSlave()
	case 1:
		r.node.SignalDaemon("KILL")
	}
	r.letOperatorsRun()
	r.restart(testnode.DRADriverUnit)
}

// deleteClaim exempts no device from the checker, because a claim that is in use is only marked for deletion, and still reserves.
func (r *run) deleteClaim() {
	claims := r.node.SlaveClaims()
	if len(claims) == 0 {
		return
	}
	err := r.node.API(http.MethodDelete, testnode.ClaimPath(testnode.SlaveNamespace, pick(r.random, claims).Name), nil, nil)
	if err != nil && !errors.Is(err, testnode.ErrNotFound) {
		r.Fatal(err)
	}
}

func (r *run) disturbPreparing(fault string) {
	defer r.node.SetPrepareFault(fault)()
	r.letOperatorsRun()
}

// retryPreparing keeps changing a pod's annotations until stop is called, which makes the kubelet try again to prepare its claim.
// A pod that gets a force-deleted slave pod's GPU fails its first attempt, and would otherwise take the GPU only after a minute.
func (r *run) retryPreparing(pod string) (stop func()) {
	ctx, cancel := context.WithCancel(r.Context())
	var retrying sync.WaitGroup
	retrying.Go(func() {
		for attempt := 0; ; attempt++ {
			select {
			case <-ctx.Done():
				return
			case <-time.After(2 * time.Second):
			}
			patch := map[string]any{"metadata": map[string]any{"annotations": map[string]string{"attempt": strconv.Itoa(attempt)}}}
			if err := r.node.API(http.MethodPatch, testnode.PodPath("default", pod), patch, nil); err != nil {
				r.Errorf("annotate pod %s: %v", pod, err)
			}
		}
	})
	return func() {
		cancel()
		retrying.Wait()
	}
}
