package reserve

import (
	"context"
	"os"
	"slices"
	"testing"
	"testing/synctest"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/kubelet/pkg/apis/podresources/v1alpha1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// fakeKubelet is a kubelet without a socket, so that it can run under a fake clock.
type fakeKubelet struct {
	podresources.PodResourcesListerClient
	pods             []*podresources.PodResources
	allocatable      []*podresources.ContainerDevices
	throttled, calls int
}

func (k *fakeKubelet) List(context.Context, *podresources.ListPodResourcesRequest, ...grpc.CallOption) (*podresources.ListPodResourcesResponse, error) {
	if k.calls++; k.calls <= k.throttled {
		return nil, status.Error(codes.ResourceExhausted, "rejected by rate limit")
	}
	return &podresources.ListPodResourcesResponse{PodResources: k.pods}, nil
}

func (k *fakeKubelet) GetAllocatableResources(context.Context, *podresources.AllocatableResourcesRequest, ...grpc.CallOption) (*podresources.AllocatableResourcesResponse, error) {
	return &podresources.AllocatableResourcesResponse{Devices: k.allocatable}, nil
}

var otherDevices = &podresources.ContainerDevices{ResourceName: "example.com/nic", DeviceIds: []string{"eth0"}}

func TestAllocationsListEachGPUOnceAndTellSlavePodsByNamespace(t *testing.T) {
	kubelet := Kubelet{service: &fakeKubelet{pods: []*podresources.PodResources{
		podWith(kube.SlaveNamespace, "slave", gpus("1", "0"), otherDevices, gpus("1")),
		podWith("default", "slave", gpus("2")),
	}}}
	got, err := NewPool(nil, &kubelet, nil).Allocations(t.Context())
	if err != nil || len(got) != 3 || got[2] != (Allocation{DeviceID: "2", Namespace: "default", Pod: "slave", Container: "c"}) || !slices.Equal(got.Of("slave"), []string{"0", "1"}) || got.Of("") != nil {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestWhichDevicesAreAllocatable(t *testing.T) {
	dir := t.TempDir()
	advertise := func(devices ...*podresources.ContainerDevices) ([]Device, error) {
		return (&Kubelet{dir: dir, mpsRoot: dir, service: &fakeKubelet{allocatable: devices}}).Allocatable(t.Context())
	}
	named := func(resource, id string) *podresources.ContainerDevices {
		return &podresources.ContainerDevices{ResourceName: resource, DeviceIds: []string{id}}
	}
	got, err := advertise(gpus("1"), otherDevices, named("nvidia.com/gpu.shared", "2::0"), named("nvidia.com/hostdev", "0000:3b:00.0"), gpus("0"), gpus("1"))
	if want := []Device{{Resource, "0"}, {Resource, "1"}, {"nvidia.com/gpu.shared", "2::0"}}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v, want %v", got, err, want)
	}
	_, err = advertise(otherDevices)
	testenv.WantError(t, err, api.ErrUnavailable, "device plugin")
	_, err = advertise(gpus("0", "nvidia0-share1"))
	testenv.WantError(t, err, api.ErrUnsupported, "nvidia0-share1")
	_, err = advertise(named("tencent.com/vcuda-core", "tencent.com/vcuda-core-0"))
	testenv.WantError(t, err, api.ErrUnsupported, "gpu-manager")

	must(t, os.MkdirAll(dir+"/nvidia.com/gpu/.started", 0o700))
	_, err = advertise(gpus("0::0"))
	testenv.WantError(t, err, api.ErrUnsupported, "MPS")
	_, err = advertise(gpus("0"), named("nvidia.com/gpu.shared", "2::0")) // the file is left from an earlier setting
	must(t, err)
}

type alphaKubelet struct {
	v1alpha1.UnimplementedPodResourcesListerServer
}

func (alphaKubelet) List(context.Context, *v1alpha1.ListPodResourcesRequest) (*v1alpha1.ListPodResourcesResponse, error) {
	devices := []*v1alpha1.ContainerDevices{{ResourceName: Resource, DeviceIds: []string{"3"}}}
	return &v1alpha1.ListPodResourcesResponse{PodResources: []*v1alpha1.PodResources{
		{Namespace: "ml", Name: "job", Containers: []*v1alpha1.ContainerResources{{Name: "c", Devices: devices}}},
	}}, nil
}

func TestAKubeletWithOnlyV1alpha1(t *testing.T) {
	dir, server := testenv.SocketDir(t), grpc.NewServer()
	v1alpha1.RegisterPodResourcesListerServer(server, alphaKubelet{})
	testenv.Serve(t, server, dir+"/pod-resources/kubelet.sock")
	kubelet, err := DialKubelet(dir)
	must(t, err)
	defer kubelet.Close()
	if got, err := NewPool(nil, kubelet, nil).Allocations(t.Context()); err != nil || !slices.Equal(got, Allocations{{DeviceID: "3", Namespace: "ml", Pod: "job", Container: "c"}}) {
		t.Errorf("allocations: %v, %v", got, err)
	}
	if got, err := kubelet.Allocatable(t.Context()); got != nil || err != nil {
		t.Errorf("allocatable: %v, %v, want nil", got, err)
	}
}

func TestCallsThatTheKubeletThrottlesAreRetriedALimitedNumberOfTimes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for throttled, want := range map[int]codes.Code{throttledAttempts - 1: codes.OK, throttledAttempts: codes.ResourceExhausted} {
			if _, err := (&Kubelet{service: &fakeKubelet{throttled: throttled}}).list(t.Context()); status.Code(err) != want {
				t.Errorf("after %d refusals: %v", throttled, err)
			}
		}
	})
}
