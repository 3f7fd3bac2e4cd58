package dra

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// This file says which containers have which GPUs through claims.

// Use is a GPU that the driver has prepared for a container.
type Use struct {
	UUID, Namespace, Pod string
	// Container is empty if the GPU belongs to a request of the claim that none of the pod's containers names.
	Container string
	// Unconfirmed says that the claim could not be read, so the container may have only admin access.
	Unconfirmed bool
}

// Uses returns the GPUs in the kubelet's list of pods. The kubelet lists a claim's devices only once the driver has prepared them.
// It leaves out admin access, with which a monitoring pod gets GPUs that the scheduler still counts as free.
// If it cannot tell which GPU a device is, it returns the other GPUs and an error.
func (n *Node) Uses(ctx context.Context, pods []*podresources.PodResources) (uses []Use, err error) {
	lookups, cancel := context.WithTimeout(ctx, lookupWait)
	defer cancel()
	listed := listedClaims(pods)
	defer n.access.keepOnly(listed)
	for _, claim := range listed {
		accesses := n.accessThrough(lookups, claim)
		for _, name := range claim.devices {
			uuid, known := n.slices.uuid(name)
			if !known && err == nil { // one failed lookup is enough, since each can take until its timeout
				uuid, err = n.UUID(ctx, name)
			}
			use := Use{UUID: uuid, Namespace: claim.namespace, Pod: claim.pod, Container: claim.container, Unconfirmed: accesses[name] == unknownAccess}
			if accesses[name] == noAccess {
				use.Container = ""
			}
			// After a reboot the kubelet lists a device twice.
			if accesses[name] != adminAccess && uuid != "" && !slices.Contains(uses, use) {
				uses = append(uses, use)
			}
		}
	}
	return slices.DeleteFunc(slices.Clone(uses), func(use Use) bool {
		return use.Container == "" && slices.ContainsFunc(uses, func(other Use) bool {
			return other.Container != "" && other.UUID == use.UUID && other.Namespace == use.Namespace && other.Pod == use.Pod
		})
	}), err
}

// containerClaim is a claim that a container names. The CDI name contains the claim's UID, so it tells claims of the same name apart.
type containerClaim struct{ namespace, pod, container, claim, cdiName string }

// listedClaim is a claim with the names of its prepared GPUs. The kubelet lists all of them, even if the container names only one request.
type listedClaim struct {
	containerClaim
	devices []string
}

func listedClaims(pods []*podresources.PodResources) (listed []listedClaim) {
	for _, pod := range pods {
		for _, c := range pod.GetContainers() {
			for _, claim := range c.GetDynamicResources() {
				next := listedClaim{containerClaim: containerClaim{namespace: pod.GetNamespace(), pod: pod.GetName(), container: c.GetName(), claim: claim.GetClaimName()}}
				if next.devices, next.cdiName = preparedGPUs(claim); len(next.devices) > 0 {
					listed = append(listed, next)
				}
			}
		}
	}
	return listed
}

// preparedGPUs returns the names of a claim's GPUs, and one of their CDI names.
func preparedGPUs(claim *podresources.DynamicResource) (names []string, cdiName string) {
	for _, r := range claim.GetClaimResources() {
		if r.GetDriverName() != kube.DRADriver {
			continue
		}
		names = append(names, r.GetDeviceName())
		for _, cdi := range r.GetCdiDevices() {
			cdiName = max(cdiName, cdi.GetName())
		}
	}
	return names, cdiName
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
		count += len(kube.AllocatedGPUs(claim, named.Request))
	}
	return count, nil
}
