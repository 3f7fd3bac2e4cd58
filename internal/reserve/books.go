package reserve

import (
	"context"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/device"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/unixrpc"
)

// Resource is the name under which NVIDIA's device plugin offers whole GPUs.
const Resource = "nvidia.com/gpu"

// All clients of PodResources share a rate limit of 100 calls a second.
const (
	throttledWait  = 15 * time.Millisecond
	throttledTries = 60
)

// Allocation is a device that the kubelet has given to a container.
type Allocation struct {
	DeviceID                  string
	Namespace, Pod, Container string
}

// Slave returns the name of the pod if it is a slave pod, and otherwise "".
func (a Allocation) Slave() string {
	if a.Namespace != kube.SlaveNamespace {
		return ""
	}
	return a.Pod
}

// Allocations are the kubelet's books. One that has just started may leave pods out, so absence proves nothing.
type Allocations []Allocation

// Of returns the devices of a slave pod.
func (books Allocations) Of(slave string) []string {
	var ids []string
	for _, a := range books {
		if slave != "" && a.Slave() == slave {
			ids = append(ids, a.DeviceID)
		}
	}
	return ids
}

// Kubelet reads the kubelet's PodResources service.
type Kubelet struct {
	conn    *grpc.ClientConn
	service podresources.PodResourcesListerClient
}

// DialKubelet returns the kubelet whose root directory is dir. It need not be running.
func DialKubelet(dir string) (*Kubelet, error) {
	conn, err := unixrpc.Dial(filepath.Join(dir, "pod-resources", "kubelet.sock"), "the kubelet", "start it, or set kubelet_dir in the config file")
	if err != nil {
		return nil, err
	}
	return &Kubelet{conn: conn, service: podresources.NewPodResourcesListerClient(conn)}, nil
}

// Close ends the connection.
func (k *Kubelet) Close() error { return k.conn.Close() }

// Allocations returns who has which GPU. The call also makes the kubelet tidy its state: do not poll it tightly.
func (k *Kubelet) Allocations(ctx context.Context) (Allocations, error) {
	reply, err := patiently(ctx, k.service.List, &podresources.ListPodResourcesRequest{})
	if err != nil {
		return nil, err
	}
	var books Allocations
	for _, pod := range reply.GetPodResources() {
		for _, c := range pod.GetContainers() {
			for _, id := range gpuIDs(c.GetDevices()) {
				books = append(books, Allocation{DeviceID: id, Namespace: pod.GetNamespace(), Pod: pod.GetName(), Container: c.GetName()})
			}
		}
	}
	return books, nil
}

// Offered returns the healthy GPUs of the device plugin, allocated or not.
// It fails when there are none, as while the plugin restarts, and when they are not whole GPUs.
func (k *Kubelet) Offered(ctx context.Context) ([]string, error) {
	reply, err := patiently(ctx, k.service.GetAllocatableResources, &podresources.AllocatableResourcesRequest{})
	if err != nil {
		return nil, err
	}
	ids := gpuIDs(reply.GetDevices())
	if len(ids) == 0 {
		return nil, api.Errorf(api.ErrUnavailable, "the kubelet has no healthy %s to give: check that NVIDIA's device plugin runs on this node, then retry", Resource)
	}
	for _, id := range ids {
		if err := device.CheckID(id); err != nil {
			return nil, err
		}
	}
	return ids, nil
}

// gpuIDs drops repeats: a device is listed once for each of its NUMA nodes.
func gpuIDs(devices []*podresources.ContainerDevices) []string {
	var ids []string
	for _, d := range devices {
		if d.GetResourceName() == Resource {
			ids = append(ids, d.GetDeviceIds()...)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

func patiently[Req, Reply any](ctx context.Context, call func(context.Context, Req, ...grpc.CallOption) (Reply, error), req Req) (Reply, error) {
	for try := 1; ; try++ {
		reply, err := call(ctx, req)
		if status.Code(err) != codes.ResourceExhausted || try == throttledTries || !sleep(ctx, throttledWait) {
			return reply, err
		}
	}
}

// sleep reports false when ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
