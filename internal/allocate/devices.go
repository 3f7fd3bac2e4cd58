package allocate

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

// This file matches the kubelet's devices with the driver's GPUs, and says who has them.

// readDevices asks the kubelet which devices there are and which pods have them.
func (a *Allocator) readDevices(ctx context.Context) (node snapshot, err error) {
	if node.allocatable, err = a.allocatable(ctx); err == nil {
		node.allocations, err = a.allocationsWithoutPlaceholders(ctx)
	}
	return node, err
}

// allocatable returns the node's healthy devices. If the kubelet is too old to list them, it assumes every GPU.
func (a *Allocator) allocatable(ctx context.Context) ([]reserve.Device, error) {
	devices, err := a.deps.Pool.Allocatable(ctx)
	if devices != nil || err != nil {
		return devices, err
	}
	inventory, err := a.deps.Driver.InventoryFor(nil)
	for _, gpu := range inventory {
		if len(gpu.Files) > 0 {
			devices = append(devices, reserve.Device{Resource: reserve.Resource, ID: gpu.UUID})
		}
	}
	return devices, err
}

// Capacity returns how many healthy devices of a resource the node has. resource may be empty if the node has only one.
func (a *Allocator) Capacity(ctx context.Context, resource string) (int, error) {
	devices, err := a.allocatable(ctx)
	if err == nil {
		resource, err = reserve.ResourceFor(a.deps.Pool, reserve.Spec{Resource: resource}, devices)
	}
	return len(idsOf(devices, resource)), err
}

// current returns node with the ledger and the time as they are now.
func (a *Allocator) current(node snapshot) snapshot {
	node.attachments, node.now = a.deps.Ledger.View().Attachments, a.deps.Uptime()
	return node
}

// Describe says who has each GPU of an inventory.
func (a *Allocator) Describe(ctx context.Context, inventory []device.GPU) (api.GPUsResult, error) {
	allocations, err := a.deps.Pool.Allocations(ctx)
	if err != nil {
		return api.GPUsResult{}, err
	}
	node := a.current(snapshot{})
	node.allocations, _ = a.deps.Pods.Active(ctx, allocations) // after an error it is the kubelet's list, which is the best there is
	node.allocatable, _ = a.allocatable(ctx)                   // after an error no GPU shows as free, and status says why
	result := api.GPUsResult{GPUs: []api.GPUStatus{}}
	for _, gpu := range inventory {
		status := api.GPUStatus{GPU: gpu.GPU, State: api.GPUFree, Holders: node.owners(gpu.Is)}
		switch {
		case len(gpu.Files) == 0 || len(status.Holders) == 0 && !slices.ContainsFunc(idsOf(node.allocatable, ""), gpu.Is):
			status.State = api.GPUUnavailable
		case slices.ContainsFunc(status.Holders, func(h api.Holder) bool { return h.Attachment != "" }):
			status.State = api.GPUAttached
		case len(status.Holders) > 0:
			status.State = api.GPUAllocated
		}
		result.GPUs = append(result.GPUs, status)
	}
	return result, nil
}

// owners returns the containers that have a device whose ID matches. A slave pod is shown as its target.
func (node snapshot) owners(match func(id string) bool) (owners []api.Holder) {
	for _, a := range node.attachments {
		if a.DeviceID != "" && match(a.DeviceID) {
			owners = append(owners, api.Holder{Namespace: a.Target.Namespace, Pod: a.Target.Pod, Container: a.Target.Container, Attachment: a.ID})
		}
	}
	attached := len(owners) > 0
	for _, a := range node.allocations {
		if match(a.DeviceID) && (a.Slave() == "" || !attached) {
			owners = append(owners, api.Holder{Namespace: a.Namespace, Pod: a.Pod, Container: a.Container})
		}
	}
	return owners
}

// describeOwners says which pod has how many of the devices.
func (node snapshot) describeOwners(ids []string) string {
	counts := map[string]int{}
	for _, id := range ids {
		for _, h := range node.owners(func(other string) bool { return other == id }) {
			verb := "has"
			if h.Attachment != "" {
				verb = "has hot-plugged"
			}
			counts[h.Namespace+"/"+h.Pod+" "+verb]++
		}
	}
	var owners []string
	for owner, count := range counts {
		owners = append(owners, fmt.Sprint(owner, " ", count))
	}
	slices.Sort(owners)
	return strings.Join(owners, ", ")
}

// idsOf returns the IDs of the devices of one resource, or of all for "".
func idsOf(devices []reserve.Device, resource string) (ids []string) {
	for _, d := range devices {
		if resource == "" || d.Resource == resource {
			ids = append(ids, d.ID)
		}
	}
	return ids
}

func unallocated(ids []string, allocations reserve.Allocations) []string {
	return without(ids, func(id string) bool {
		return slices.ContainsFunc(allocations, func(a reserve.Allocation) bool { return a.DeviceID == id })
	})
}

// resolveNames returns the whole GPUs that the selectors name, and their devices.
func (node snapshot) resolveNames(selectors []string) (gpus []device.GPU, devices []reserve.Device, err error) {
	for _, text := range selectors {
		matches, err := device.ParseSelector(text)
		if err != nil {
			return nil, nil, err
		}
		found := filter(node.inventory, func(g device.GPU) bool { return matches(g.GPU) })
		if len(found) == 0 {
			return nil, nil, api.Errorf(api.ErrNotFound, "this node has no GPU %q that answers the driver: see `gpuhotplugctl gpus`", text)
		}
		gpu := found[0]
		offered := filter(node.allocatable, func(d reserve.Device) bool { return gpu.Is(d.ID) })
		switch {
		case gpu.IsMIG() || slices.ContainsFunc(idsOf(offered, ""), device.IsReplica):
			err = api.Errorf(api.ErrUnsupported, "GPU %q is split or shared, and only a whole GPU can be chosen: ask by count and resource", text)
		case len(found) > 1:
			err = api.Errorf(api.ErrInvalid, "%q fits several GPUs: give more of the UUID", text)
		case len(offered) == 0 || len(gpu.Files) == 0:
			err = api.Errorf(api.ErrUnavailable, "GPU %q is not healthy, or the node does not offer it to the scheduler: choose another", text)
		case slices.Contains(devices, offered[0]):
			err = api.Errorf(api.ErrInvalid, "GPU %d is named twice: name each once", gpu.Index)
		case len(devices) > 0 && devices[0].Resource != offered[0].Resource:
			err = api.Errorf(api.ErrInvalid, "the GPUs are offered under different resource names: attach them one by one")
		}
		if err != nil {
			return nil, nil, err
		}
		gpus, devices = append(gpus, gpu), append(devices, offered[0])
	}
	return gpus, devices, nil
}
