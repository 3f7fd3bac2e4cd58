package reserve

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/wait"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cri"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
)

// All clients of PodResources share a rate limit of 100 calls a second.
const (
	throttledDelay    = 15 * time.Millisecond
	throttledAttempts = 60
)

// alphaList is the only method of kubelets before 1.20. Its messages are a subset of v1's.
const alphaList = "/v1alpha1.PodResourcesLister/List"

// Kubelet reads the kubelet's PodResources service.
type Kubelet struct {
	dir     string
	mpsRoot string
	conn    *grpc.ClientConn
	service podresources.PodResourcesListerClient
}

// DialKubelet returns a client of the kubelet whose root directory is dir. The kubelet need not be running yet.
func DialKubelet(dir string) (*Kubelet, error) {
	conn, err := cri.DialUnix(filepath.Join(dir, "pod-resources", "kubelet.sock"), "the kubelet", "start it, or set kubelet_dir in the daemon's settings")
	if err != nil {
		return nil, err
	}
	return &Kubelet{dir: dir, mpsRoot: defaultMPSRoot, conn: conn, service: podresources.NewPodResourcesListerClient(conn)}, nil
}

// Close ends the connection.
func (k *Kubelet) Close() error { return k.conn.Close() }

// list returns the node's pods and their devices.
func (k *Kubelet) list(ctx context.Context) (*podresources.ListPodResourcesResponse, error) {
	reply, err := callWithRetries(ctx, k.service.List, &podresources.ListPodResourcesRequest{})
	if status.Code(err) == codes.Unimplemented {
		reply = &podresources.ListPodResourcesResponse{}
		err = k.conn.Invoke(ctx, alphaList, &podresources.ListPodResourcesRequest{}, reply)
	}
	return reply, err
}

// pluginAllocations returns which container has which of the device plugins' devices that match.
func pluginAllocations(reply *podresources.ListPodResourcesResponse, match func(resource, id string) bool) (allocations Allocations) {
	for _, pod := range reply.GetPodResources() {
		for _, c := range pod.GetContainers() {
			for _, d := range filterDevices(c.GetDevices(), match) {
				allocations = append(allocations, Allocation{DeviceID: d.ID, Namespace: pod.GetNamespace(), Pod: pod.GetName(), Container: c.GetName()})
			}
		}
	}
	return allocations
}

// Owners returns the containers that have devices of a resource which is not a GPU.
func (k *Kubelet) Owners(ctx context.Context, resource string) (Allocations, error) {
	reply, err := k.list(ctx)
	return pluginAllocations(reply, func(name, _ string) bool { return name == resource }), err
}

var errNoPluginDevices = api.Errorf(api.ErrUnavailable,
	"the kubelet has no healthy %s to allocate: check that NVIDIA's device plugin or DRA driver runs on this node, then retry", Resource)

// Allocatable returns the healthy devices of the device plugin, allocated or not, or nil if the kubelet is too old to tell.
// It fails when there are none, for example while the plugin restarts, and when something else manages the GPUs.
func (k *Kubelet) Allocatable(ctx context.Context) ([]Device, error) {
	reply, err := callWithRetries(ctx, k.service.GetAllocatableResources, &podresources.AllocatableResourcesRequest{})
	// Kubernetes 1.21 and 1.22 have the call behind a feature gate.
	if status.Code(err) == codes.Unimplemented || status.Code(err) == codes.Unknown && strings.Contains(err.Error(), "GetAllocatableResources disabled") {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	allocatable := filterDevices(reply.GetDevices(), isGPU)
	if err := errors.Join(refuseGPUManager(reply.GetDevices()), refuseMPS(k.mpsRoot, allocatable)); err != nil {
		return nil, err
	}
	if len(allocatable) == 0 {
		return nil, errNoPluginDevices
	}
	for _, d := range allocatable {
		if err := device.CheckID(d.ID); err != nil {
			return nil, err
		}
	}
	return allocatable, nil
}

// isGPU distinguishes GPUs from NVIDIA's network cards, whose resources have the same prefix.
func isGPU(resource, id string) bool {
	name, found := strings.CutPrefix(resource, vendorPrefix)
	return found && (strings.HasPrefix(name, "gpu") || strings.HasPrefix(name, "mig-") || strings.HasPrefix(id, "GPU-") || strings.HasPrefix(id, "MIG-"))
}

// filterDevices returns the devices that match, sorted and without duplicates.
// The kubelet lists a device once for each of its NUMA nodes.
func filterDevices(devices []*podresources.ContainerDevices, match func(resource, id string) bool) []Device {
	var found []Device
	for _, d := range devices {
		for _, id := range d.GetDeviceIds() {
			if match(d.GetResourceName(), id) {
				found = append(found, Device{Resource: d.GetResourceName(), ID: id})
			}
		}
	}
	return slices.Compact(sortDevices(found))
}

func sortDevices(devices []Device) []Device {
	slices.SortFunc(devices, func(a, b Device) int { return cmp.Or(cmp.Compare(a.Resource, b.Resource), cmp.Compare(a.ID, b.ID)) })
	return devices
}

// callWithRetries repeats a call that the kubelet's rate limit has rejected.
func callWithRetries[Req, Reply any](ctx context.Context, call func(context.Context, Req, ...grpc.CallOption) (Reply, error), req Req) (reply Reply, err error) {
	attempts := 0
	// The last call's own error says more than that of the context.
	_ = wait.PollUntilContextCancel(ctx, throttledDelay, true, func(ctx context.Context) (bool, error) {
		attempts++
		reply, err = call(ctx, req)
		return status.Code(err) != codes.ResourceExhausted || attempts == throttledAttempts, nil
	})
	return reply, err
}
