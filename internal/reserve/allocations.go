package reserve

import "github.com/gpuhotplug/gpuhotplug/internal/kube"

const (
	// Resource is the name under which NVIDIA's device plugin advertises GPUs, unless it shares or partitions them.
	Resource = "nvidia.com/gpu"
	// vendorPrefix is the prefix of all resources that the device plugin advertises.
	vendorPrefix = "nvidia.com/"
)

// Device is a GPU, a MIG device or a replica that the node offers. A DRA device has its UUID as its ID,
// and the resource that the device plugin would advertise it under.
type Device struct{ Resource, ID string }

// Allocation is a device that the kubelet has given to a container.
type Allocation struct {
	DeviceID       string
	Namespace, Pod string
	// Container is empty if the pod's claim has the device, but gives it to none of the containers.
	Container string
	// Unconfirmed says that the container may have only admin access to the device, since its claim could not be read.
	Unconfirmed bool
}

// IsSlaveNamespace reports whether the pods of a namespace are slave pods.
func IsSlaveNamespace(namespace string) bool { return namespace == kube.SlaveNamespace }

// Slave returns the name of the pod if it is a slave pod, and otherwise "".
func (a Allocation) Slave() string {
	if !IsSlaveNamespace(a.Namespace) {
		return ""
	}
	return a.Pod
}

// Allocations are all the devices that the kubelet has allocated.
// A kubelet that has just started may leave pods out, so the absence of a pod proves nothing.
type Allocations []Allocation

// Of returns the devices of a slave pod.
func (all Allocations) Of(slave string) []string {
	var ids []string
	for _, a := range all {
		if slave != "" && a.Slave() == slave {
			ids = append(ids, a.DeviceID)
		}
	}
	return ids
}
