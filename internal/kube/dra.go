package kube

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/utils/ptr"
)

// These name what gpuhotplug uses of Dynamic Resource Allocation (DRA).
const (
	// DRAGroup is the API group of ResourceClaims, ResourceSlices and DeviceClasses.
	DRAGroup = "resource.k8s.io"
	// DRADriver is the name of NVIDIA's DRA driver for GPUs.
	DRADriver = "gpu.nvidia.com"
	// DriverSelector is the first selector of a slave pod's claim. The admission policy requires it, so that a node can claim nothing but GPUs.
	DriverSelector = "device.driver == '" + DRADriver + "'"
	// SlaveClaim is what a slave pod's spec calls its ResourceClaim, and the name of that claim's only request.
	SlaveClaim = "gpu"
)

// ClaimName returns the name of a slave pod's ResourceClaim. It includes the node, so that the admission policies can keep
// a node from creating or using another node's claim. A slave pod's name has no dot.
func ClaimName(slave, node string) string {
	return slave + "." + strings.ReplaceAll(LabelValue(node), ".-", "--") // a shortened name can have a dot before its hash
}

// DRAPermissions returns the part of [Permissions] that only a node with DRA needs. RBAC cannot confine a list of ResourceSlices to one node.
// The daemon deletes no claim, because each is owned by its slave pod. It reads other pods' claims to recognise admin access.
func DRAPermissions() []Permission {
	return append(Permission{Group: DRAGroup, Resource: "resourceclaims", Namespace: SlaveNamespace}.WithVerbs("create", "list", "watch"),
		Permission{Verb: "get", Group: DRAGroup, Resource: "resourceclaims"},
		Permission{Verb: "get", Group: DRAGroup, Resource: "deviceclasses"},
		Permission{Verb: "list", Group: DRAGroup, Resource: "resourceslices"},
		Permission{Verb: "watch", Group: DRAGroup, Resource: "resourceslices"},
	)
}

// PreStopCommand is the preStop hook of a slave pod with a claim. It runs the sandbox image's only program once more, which never exits.
const PreStopCommand = "/proc/1/exe"

// ResolveClaim returns the name of the ResourceClaim behind an entry in a pod's spec, or "" if there is none.
func ResolveClaim(pod *corev1.Pod, entry string) string {
	for _, c := range pod.Spec.ResourceClaims {
		if c.Name == entry && c.ResourceClaimName != nil {
			return *c.ResourceClaimName
		}
	}
	for _, c := range pod.Status.ResourceClaimStatuses { // these were made from templates
		if c.Name == entry && c.ResourceClaimName != nil {
			return *c.ResourceClaimName
		}
	}
	return ""
}

// AllocatedGPUs returns the devices of NVIDIA's driver in a claim, which may be nil.
// Unless request is empty, it returns only those that the claim has for the request of that name.
func AllocatedGPUs(claim *resourcev1.ResourceClaim, request string) []resourcev1.DeviceRequestAllocationResult {
	if claim == nil || claim.Status.Allocation == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(claim.Status.Allocation.Devices.Results), func(r resourcev1.DeviceRequestAllocationResult) bool {
		name, _, _ := strings.Cut(r.Request, "/") // a subrequest follows the slash
		return r.Driver != DRADriver || request != "" && name != request
	})
}

// IsAdminAccess reports whether a claim has a device only to monitor or manage it. That keeps no other claim from the device.
func IsAdminAccess(r resourcev1.DeviceRequestAllocationResult) bool {
	return ptr.Deref(r.AdminAccess, false)
}
