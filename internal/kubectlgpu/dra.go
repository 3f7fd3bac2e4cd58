package kubectlgpu

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/resourceslice"
)

const (
	claimResource = "resourceclaims"
	sliceResource = "resourceslices"
)

// device is a GPU or a static MIG device that NVIDIA's DRA driver publishes.
type device struct {
	id deviceID
	// resource is the name that the device plugin would give it.
	resource, model string
	tainted         bool
}

type deviceID struct{ pool, name string }

// devices returns the DRA devices by the name of their node. node, unless it is empty, selects one node.
// A cluster that does not serve DRA has none.
func (c *cluster) devices(ctx context.Context, node string) (map[string][]device, error) {
	only := selector{fields: resourcev1.ResourceSliceSelectorDriver + "=" + kube.DRADriver}
	if node != "" {
		only.fields += "," + resourcev1.ResourceSliceSelectorNodeName + "=" + node
	}
	published, err := list[resourcev1.ResourceSlice](ctx, c, collection{resource: sliceResource}, only)
	if errors.Is(err, api.ErrNotFound) || errors.Is(err, api.ErrDenied) && c.lacksAPI(ctx, kube.DRAGroup, resourcev1.SchemeGroupVersion.Version) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	byNode := map[string][]device{}
	for _, d := range resourceslice.Devices(published) {
		if d.Node != "" && d.Resource != "" { // any other device is another way to use a GPU that is also published whole
			byNode[d.Node] = append(byNode[d.Node], device{deviceID{d.Pool, d.Name}, d.Resource, d.Product, d.Tainted})
		}
	}
	return byNode, nil
}

// exclusiveGPUs is [kube.AllocatedGPUs] without admin access.
func exclusiveGPUs(claim *resourcev1.ResourceClaim, request string) []resourcev1.DeviceRequestAllocationResult {
	return slices.DeleteFunc(kube.AllocatedGPUs(claim, request), kube.IsAdminAccess)
}

// owners returns the pod for which each allocated device is claimed. It has no name unless that pod owns the claim, as a slave pod does.
func (c *cluster) owners(ctx context.Context) (map[deviceID]podName, error) {
	owners := map[deviceID]podName{}
	return owners, each(ctx, c, collection{resource: claimResource}, selector{}, func(claim *resourcev1.ResourceClaim) {
		owner := podName{namespace: claim.Namespace}
		if controller := metav1.GetControllerOf(claim); controller != nil {
			owner.name = controller.Name
		}
		for _, r := range exclusiveGPUs(claim, "") {
			owners[deviceID{r.Pool, r.Device}] = owner
		}
	})
}

// claimsOf returns a pod's ResourceClaims by the names that its spec gives them. It leaves out those that do not exist yet.
func (c *cluster) claimsOf(ctx context.Context, pod *corev1.Pod) (map[string]*resourcev1.ResourceClaim, error) {
	claims, from := map[string]*resourcev1.ResourceClaim{}, collection{claimResource, pod.Namespace}
	for _, entry := range pod.Spec.ResourceClaims {
		name := kube.ResolveClaim(pod, entry.Name)
		if name == "" {
			continue
		}
		var claim resourcev1.ResourceClaim
		if err := from.failure("get", decode(from.on(c.client.Get()).Suffix(name).Do(ctx), &claim)); err == nil {
			claims[entry.Name] = &claim
		} else if !errors.Is(err, api.ErrNotFound) {
			return nil, err
		}
	}
	return claims, nil
}
