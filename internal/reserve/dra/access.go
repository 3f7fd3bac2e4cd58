package dra

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	resourcev1 "k8s.io/api/resource/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// lookupWait is how long a list of allocations waits for new claims to be read. A revocation can depend on that list,
// so it must not wait for an API server that is down.
const lookupWait = 300 * time.Millisecond

// access is the way in which a container has a device of a claim. Only the claim and the pod's spec say that, and the kubelet does not.
type access int

// If a claim has a device through several requests, the greatest access counts.
const (
	unknownAccess access = iota
	adminAccess
	// noAccess means that the device is allocated to the claim, for a request that the container does not name.
	noAccess
	exclusiveAccess
)

// accessCache has a map from device name to access for each [containerClaim], so that the claim is read only once.
type accessCache struct {
	claims  sync.Map
	lookups singleflight.Group
}

// accessThrough returns the access to each of a claim's devices. It returns nil if ctx ends first. The lookup then goes on, for the next call.
func (n *Node) accessThrough(ctx context.Context, listed listedClaim) map[string]access {
	if listed.namespace == kube.SlaveNamespace {
		accesses := map[string]access{}
		for _, name := range listed.devices {
			accesses[name] = exclusiveAccess
		}
		return accesses
	}
	key := listed.containerClaim
	if _, known := n.access.claims.Load(key); !known {
		select {
		case <-ctx.Done():
		case <-n.access.lookups.DoChan(fmt.Sprint(key), func() (any, error) { return nil, n.lookUpAccess(context.WithoutCancel(ctx), key) }):
		}
	}
	cached, _ := n.access.claims.Load(key)
	accesses, _ := cached.(map[string]access)
	return accesses
}

// lookUpAccess reads a claim and fills in the cache. It also does so if the claim has lost its devices, since asking again would not help.
func (n *Node) lookUpAccess(ctx context.Context, key containerClaim) error {
	claim, err := n.getClaim(ctx, key.namespace, key.claim)
	if err != nil {
		return err
	}
	named, err := n.namedDevices(ctx, key, claim)
	if err != nil {
		return err
	}
	accesses := map[string]access{}
	for _, r := range kube.AllocatedGPUs(claim, "") {
		found := noAccess
		if kube.IsAdminAccess(r) {
			found = adminAccess
		} else if slices.ContainsFunc(named, func(own allocationResult) bool { return own.Request == r.Request }) {
			found = exclusiveAccess
		}
		accesses[r.Device] = max(accesses[r.Device], found)
	}
	n.access.claims.Store(key, accesses)
	return nil
}

type allocationResult = resourcev1.DeviceRequestAllocationResult

// namedDevices returns the GPUs of those of a claim's requests that the container names. It reads the pod only if there are several requests.
func (n *Node) namedDevices(ctx context.Context, key containerClaim, claim *resourcev1.ResourceClaim) (named []allocationResult, _ error) {
	all := kube.AllocatedGPUs(claim, "")
	if claim == nil || len(claim.Spec.Devices.Requests) < 2 {
		return all, nil
	}
	pod, err := n.cluster.PodObject(ctx, key.namespace, key.pod)
	if pod == nil {
		return all, err
	}
	found := false
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, entry := range c.Resources.Claims {
			if c.Name == key.container && kube.ResolveClaim(pod, entry.Name) == key.claim {
				named, found = append(named, kube.AllocatedGPUs(claim, entry.Request)...), true
			}
		}
	}
	if !found { // the claim was generated for an extended resource, or a new pod has the same name
		return all, nil
	}
	return named, nil
}

func (c *accessCache) keepOnly(listed []listedClaim) {
	for key := range c.claims.Range {
		if !slices.ContainsFunc(listed, func(l listedClaim) bool { return l.containerClaim == key }) {
			c.claims.Delete(key)
		}
	}
}
