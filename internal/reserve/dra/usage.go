package dra

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// This file says which containers have which GPUs through claims.

// Use is a GPU that the driver has prepared for a container.
type Use struct {
	UUID, Namespace, Pod, Container string
	// Unconfirmed says that the claim could not be read, so the container may have only admin access.
	Unconfirmed bool
}

// Uses returns the GPUs in the kubelet's list of pods. The kubelet lists a claim's devices only once the driver has prepared them.
// It leaves out admin access, with which a monitoring pod gets GPUs that the scheduler still counts as free.
func (n *Node) Uses(ctx context.Context, pods []*podresources.PodResources) (uses []Use, _ error) {
	lookups, cancel := context.WithTimeout(ctx, lookupWait)
	defer cancel()
	var listed []preparedDevice
	for _, pod := range pods {
		for _, c := range pod.GetContainers() {
			for _, d := range preparedDevices(c) {
				uuid, err := n.UUID(ctx, d.name)
				if err != nil {
					return nil, err
				}
				access := n.accessTo(lookups, d)
				use := Use{UUID: uuid, Namespace: pod.GetNamespace(), Pod: pod.GetName(), Container: c.GetName(), Unconfirmed: access == unknownAccess}
				// After a reboot the kubelet lists a device twice.
				if listed = append(listed, d); access != adminAccess && uuid != "" && !slices.Contains(uses, use) {
					uses = append(uses, use)
				}
			}
		}
	}
	n.access.keepOnly(listed)
	return uses, nil
}

// preparedDevice is one device of a claim. The CDI name contains the claim's UID, so it tells claims of the same name apart.
type preparedDevice struct{ namespace, claim, name, cdiName string }

func preparedDevices(c *podresources.ContainerResources) (devices []preparedDevice) {
	for _, claim := range c.GetDynamicResources() {
		for _, r := range claim.GetClaimResources() {
			d := preparedDevice{namespace: claim.GetClaimNamespace(), claim: claim.GetClaimName(), name: r.GetDeviceName()}
			if cdi := r.GetCdiDevices(); len(cdi) > 0 {
				d.cdiName = cdi[0].GetName()
			}
			if r.GetDriverName() == kube.DRADriver {
				devices = append(devices, d)
			}
		}
	}
	return devices
}

// allocatedGPUs returns the devices of NVIDIA's driver in a claim, which may be nil.
func allocatedGPUs(claim *resourcev1.ResourceClaim) []resourcev1.DeviceRequestAllocationResult {
	if stateOf(claim) != Allocated {
		return nil
	}
	return slices.DeleteFunc(claim.Status.Allocation.Devices.Results, func(r resourcev1.DeviceRequestAllocationResult) bool { return r.Driver != kube.DRADriver })
}

// CountClaimed returns how many GPUs the scheduler has allocated to the claims that a container names.
// Unlike [Node.Uses], it covers init containers, admin access and dynamic MIG devices.
func (n *Node) CountClaimed(ctx context.Context, pod *corev1.Pod, c corev1.Container) (count int, _ error) {
	for _, named := range c.Resources.Claims {
		name := kube.ResolveClaim(pod, named.Name)
		if name == "" {
			continue
		}
		claim, err := n.getClaim(ctx, pod.Namespace, name)
		if err != nil {
			return 0, err
		}
		for _, r := range allocatedGPUs(claim) {
			if request, _, _ := strings.Cut(r.Request, "/"); named.Request == "" || named.Request == request { // a subrequest follows the slash
				count++
			}
		}
	}
	return count, nil
}
