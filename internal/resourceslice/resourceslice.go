// Package resourceslice reads the devices out of the ResourceSlices of NVIDIA's DRA driver, for the daemon and the kubectl plugin.
package resourceslice

import (
	"cmp"
	"slices"
	"strings"

	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/utils/ptr"
)

// Device is an entry of a slice.
type Device struct {
	Node, Pool, Name string
	// UUID is empty for a dynamic MIG device, which does not exist until it is prepared.
	UUID, Product string
	// Resource is the name under which the device plugin would advertise a whole GPU or a static MIG device,
	// so that one setting suits both kinds of node. It is empty for any other device.
	Resource string
	// Tainted says that the scheduler keeps a claim without tolerations off the device. The driver taints an unhealthy GPU.
	Tainted bool
	Sharing Sharing
}

// Sharing is a way in which a device overlaps with others.
type Sharing int

// The ways to share a GPU.
const (
	Exclusive Sharing = iota
	// Passthrough gives a GPU that is also published whole to a virtual machine.
	Passthrough
	// MultipleAllocations lets several claims have the device.
	MultipleAllocations
	// DynamicMIG splits a GPU when a claim is prepared.
	DynamicMIG
)

// Devices returns the devices of the slices, by name. While a driver replaces a pool's slices, only the newest generation counts.
func Devices(list []resourcev1.ResourceSlice) (devices []Device) {
	newest := map[string]int64{}
	for _, slice := range list {
		newest[slice.Spec.Pool.Name] = max(newest[slice.Spec.Pool.Name], slice.Spec.Pool.Generation)
	}
	for _, slice := range list {
		if spec := slice.Spec; spec.Pool.Generation == newest[spec.Pool.Name] {
			for _, d := range spec.Devices {
				devices = append(devices, describe(spec, d))
			}
		}
	}
	slices.SortStableFunc(devices, func(a, b Device) int { return cmp.Compare(a.Name, b.Name) })
	return devices
}

func describe(slice resourcev1.ResourceSliceSpec, published resourcev1.Device) Device {
	attribute := func(name resourcev1.QualifiedName) string {
		return ptr.Deref(published.Attributes[name].StringValue, "")
	}
	d := Device{Node: ptr.Deref(slice.NodeName, ""), Pool: slice.Pool.Name, Name: published.Name, UUID: attribute("uuid"), Product: attribute("productName")}
	d.Tainted = slices.ContainsFunc(published.Taints, func(t resourcev1.DeviceTaint) bool {
		return t.Effect == resourcev1.DeviceTaintEffectNoSchedule || t.Effect == resourcev1.DeviceTaintEffectNoExecute
	})
	kind := attribute("type")
	switch {
	case kind == "gpu":
		d.Resource = "nvidia.com/gpu"
	case kind == "mig" && d.UUID != "":
		d.Resource = "nvidia.com/mig-" + strings.ReplaceAll(attribute("profile"), "+", ".") // a resource's name cannot have a plus
	}
	switch {
	case kind == "vfio":
		d.Sharing = Passthrough
	case ptr.Deref(published.AllowMultipleAllocations, false):
		d.Sharing = MultipleAllocations
	case len(published.ConsumesCounters) > 0 || kind == "mig" && d.UUID == "":
		d.Sharing = DynamicMIG
	}
	return d
}
