package reserve

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// books is a kubelet without a socket, so that it can run under a fake clock.
type books struct {
	podresources.PodResourcesListerClient
	pods             []*podresources.PodResources
	offered          []*podresources.ContainerDevices
	throttled, calls int
}

func (b *books) List(context.Context, *podresources.ListPodResourcesRequest, ...grpc.CallOption) (*podresources.ListPodResourcesResponse, error) {
	if b.calls++; b.calls <= b.throttled {
		return nil, status.Error(codes.ResourceExhausted, "rejected by rate limit")
	}
	return &podresources.ListPodResourcesResponse{PodResources: b.pods}, nil
}

func (b *books) GetAllocatableResources(context.Context, *podresources.AllocatableResourcesRequest, ...grpc.CallOption) (*podresources.AllocatableResourcesResponse, error) {
	return &podresources.AllocatableResourcesResponse{Devices: b.offered}, nil
}

var otherDevices = &podresources.ContainerDevices{ResourceName: "example.com/nic", DeviceIds: []string{"eth0"}}

func TestAllocationsHaveEachGPUOnceAndNoImpostor(t *testing.T) {
	kubelet := Kubelet{service: &books{pods: []*podresources.PodResources{
		podWith(kube.SlaveNamespace, "slave", gpus("1", "0"), otherDevices, gpus("1")),
		podWith("default", "slave", gpus("2")),
	}}}
	got, err := kubelet.Allocations(t.Context())
	if err != nil || len(got) != 3 || got[2] != (Allocation{"2", "default", "slave", "c"}) || !slices.Equal(got.Of("slave"), []string{"0", "1"}) || got.Of("") != nil {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestOnlyWholeGPUsAreOffered(t *testing.T) {
	offer := func(devices ...*podresources.ContainerDevices) ([]string, error) {
		return (&Kubelet{service: &books{offered: devices}}).Offered(t.Context())
	}
	if got, err := offer(gpus("1"), otherDevices, gpus("0"), gpus("1")); err != nil || !slices.Equal(got, []string{"0", "1"}) {
		t.Errorf("got %v, %v", got, err)
	}
	_, err := offer(otherDevices)
	testenv.WantError(t, err, api.ErrUnavailable, "device plugin")
	_, err = offer(gpus("0", "1::0"))
	testenv.WantError(t, err, api.ErrUnsupported, "1::0")
}

func TestTheKubeletsRateLimitIsWaitedOutButNotForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for throttled, want := range map[int]codes.Code{throttledTries - 1: codes.OK, throttledTries: codes.ResourceExhausted} {
			if _, err := (&Kubelet{service: &books{throttled: throttled}}).Allocations(t.Context()); status.Code(err) != want {
				t.Errorf("after %d refusals: %v", throttled, err)
			}
		}
	})
}
