package reserve

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// waitThrough puts each state of the slave pod "s" into the cache in turn, while wait runs. The zero Slave is a deleted pod.
func waitThrough(t *testing.T, kubelet *fakeKubelet, wait func(*testing.T, *Pool) error, states ...Slave) (err error) {
	synctest.Test(t, func(t *testing.T) {
		pool, done := NewPool(nil, &Kubelet{service: kubelet}, func() Options { return defaultOptions }), make(chan error, 1)
		for i, state := range states {
			pool.cache.write(func(slaves map[string]Slave, _ error) error {
				if slaves["s"] = state; state.Name == "" {
					delete(slaves, "s")
				}
				return nil
			})
			if i == 0 {
				go func() { done <- wait(t, pool) }()
			}
			synctest.Wait()
		}
		err = <-done
	})
	return err
}

func forDevices(t *testing.T, p *Pool) error {
	return p.awaitDevices(t.Context(), []Reservation{{Slave: "s"}}, []Selection{{Count: 1}})
}

func forRelease(t *testing.T, p *Pool) error {
	return p.awaitReleased(t.Context(), "s", p.Allocations)
}

func withAllocation() *fakeKubelet {
	return &fakeKubelet{pods: []*podresources.PodResources{podWith(kube.SlaveNamespace, "s", gpus("0"))}}
}

var (
	pending     = Slave{Name: "s"}
	unscheduled = Slave{Name: "s", Unschedulable: "Too many pods"}
	running     = Slave{Name: "s", Admitted: true}
)

func TestWaitingForDevices(t *testing.T) {
	must(t, waitThrough(t, withAllocation(), forDevices, Slave{}, pending, unscheduled, running))
	testenv.WantError(t, waitThrough(t, withAllocation(), forDevices, unscheduled), api.ErrInsufficient, "no room for a slave pod (Too many pods)")
	testenv.WantError(t, waitThrough(t, withAllocation(), forDevices, unscheduled, pending), api.ErrUnavailable, "not admitted in time")
	testenv.WantError(t, waitThrough(t, withAllocation(), forDevices, pending, Slave{}), api.ErrUnavailable, "it was deleted")
	testenv.WantError(t, waitThrough(t, withAllocation(), forDevices, Slave{Name: "s", Admitted: true, Evicted: time.Now()}), api.ErrUnavailable, "it was deleted")
}

func TestAPodThatIsRefusedDoesNotCostTheOthersTheirDevices(t *testing.T) {
	reservations := []Reservation{{Slave: "admitted"}, {Slave: "s"}}
	kubelet := withAllocation() // it lists a device for a pod that it has yet to admit
	kubelet.pods = append(kubelet.pods, podWith(kube.SlaveNamespace, "admitted", gpus("1")))
	err := waitThrough(t, kubelet, func(t *testing.T, p *Pool) error {
		p.cache.write(func(slaves map[string]Slave, _ error) error {
			slaves["admitted"] = Slave{Name: "admitted", Admitted: true}
			return nil
		})
		return p.awaitDevices(t.Context(), reservations, []Selection{{Count: 1}, {Count: 1}})
	}, unscheduled)
	testenv.WantError(t, err, api.ErrInsufficient, "no room for a slave pod")
	if !slices.Equal(reservations[0].DeviceIDs, []string{"1"}) || reservations[1].DeviceIDs != nil {
		t.Errorf("got %v", reservations)
	}
}

func TestAnAdmittedPodWithoutADeviceFailsWithoutFloodingTheKubelet(t *testing.T) {
	kubelet := &fakeKubelet{}
	testenv.WantError(t, waitThrough(t, kubelet, forDevices, running), api.ErrUnavailable, "gave it no GPU")
	if kubelet.calls > 30 {
		t.Errorf("the kubelet was asked %d times", kubelet.calls)
	}
}

func TestAReleaseWaitsForTheAPIServerAndTheKubelet(t *testing.T) {
	must(t, waitThrough(t, &fakeKubelet{}, forRelease, running, Slave{}))
	testenv.WantError(t, waitThrough(t, &fakeKubelet{}, forRelease, running), api.ErrUnavailable, "finalizers")
	testenv.WantError(t, waitThrough(t, withAllocation(), forRelease, running, Slave{}), api.ErrUnavailable, "the kubelet still has")
}
