//go:build bench

package fleet

import (
	"context"
	"maps"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/cri"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// fakeKubelet gives devices to the pods that are bound to its node, and serves PodResources.
// It is also the node's runtime, in which each of those pods runs its one container.
type fakeKubelet struct {
	podresources.UnimplementedPodResourcesListerServer
	devices []string

	mu   sync.Mutex
	pods map[types.UID]admittedPod
}

type admittedPod struct {
	target  target.Target
	devices []string
}

func (k *fakeKubelet) admit(pod *corev1.Pod) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if _, known := k.pods[pod.UID]; known {
		return
	}
	free := slices.Clone(k.devices)
	for _, other := range k.pods {
		free = slices.DeleteFunc(free, func(id string) bool { return slices.Contains(other.devices, id) })
	}
	container := pod.Spec.Containers[0]
	wanted := container.Resources.Limits[reserve.Resource]
	k.pods[pod.UID] = admittedPod{
		target:  target.Target{Namespace: pod.Namespace, Pod: pod.Name, PodUID: string(pod.UID), Container: container.Name},
		devices: free[:min(len(free), int(wanted.Value()))],
	}
}

func (k *fakeKubelet) remove(pod *corev1.Pod) {
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.pods, pod.UID)
}

func (k *fakeKubelet) admitted() []admittedPod {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Collect(maps.Values(k.pods))
}

func (k *fakeKubelet) List(context.Context, *podresources.ListPodResourcesRequest) (*podresources.ListPodResourcesResponse, error) {
	var reply podresources.ListPodResourcesResponse
	for _, pod := range k.admitted() {
		reply.PodResources = append(reply.PodResources, &podresources.PodResources{
			Namespace: pod.target.Namespace, Name: pod.target.Pod,
			Containers: []*podresources.ContainerResources{{Name: pod.target.Container, Devices: asGPUs(pod.devices)}},
		})
	}
	return &reply, nil
}

func (k *fakeKubelet) GetAllocatableResources(context.Context, *podresources.AllocatableResourcesRequest) (*podresources.AllocatableResourcesResponse, error) {
	return &podresources.AllocatableResourcesResponse{Devices: asGPUs(k.devices)}, nil
}

func asGPUs(ids []string) []*podresources.ContainerDevices {
	return []*podresources.ContainerDevices{{ResourceName: reserve.Resource, DeviceIds: ids}}
}

// Containers returns the running containers by ID, which is the UID of their pod.
func (k *fakeKubelet) Containers(context.Context) (map[string]target.Target, error) {
	running := map[string]target.Target{}
	for _, pod := range k.admitted() {
		running[pod.target.PodUID] = pod.target
	}
	return running, nil
}

func (k *fakeKubelet) Running(_ context.Context, t target.Target) (cri.Container, bool, error) {
	return cri.Container{ID: t.PodUID, PID: 1}, slices.ContainsFunc(k.admitted(), func(pod admittedPod) bool { return pod.target == t }), nil
}
