package dra

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"

	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// ClaimsPath is the collection of the slave pods' claims.
const ClaimsPath = "/apis/" + kube.DRAGroup + "/v1/namespaces/" + kube.SlaveNamespace + "/resourceclaims"

// NewClaim returns the claim of a slave pod that exists already. It asks for count devices of a class, out of those with these UUIDs.
// The pod owns the claim, so the garbage collector deletes it even if the daemon is killed or removed.
func NewClaim(slave metav1.Object, node, class string, count int, uuids []string) *resourcev1.ResourceClaim {
	var quoted []string
	for _, uuid := range uuids {
		quoted = append(quoted, strconv.QuoteToASCII(uuid))
	}
	byUUID := fmt.Sprintf("device.attributes[%q].uuid in [%s]", kube.DRADriver, strings.Join(quoted, ", "))
	return &resourcev1.ResourceClaim{
		ObjectMeta: metav1.ObjectMeta{
			Name:            kube.ClaimName(slave.GetName(), node),
			Labels:          map[string]string{kube.NodeKey: kube.LabelValue(node)},
			Annotations:     map[string]string{kube.NodeKey: node},
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: slave.GetName(), UID: slave.GetUID(), Controller: new(true)}},
		},
		Spec: resourcev1.ResourceClaimSpec{Devices: resourcev1.DeviceClaim{Requests: []resourcev1.DeviceRequest{{
			Name: kube.SlaveClaim,
			Exactly: &resourcev1.ExactDeviceRequest{
				DeviceClassName: class, AllocationMode: resourcev1.DeviceAllocationModeExactCount, Count: int64(count),
				Selectors: []resourcev1.DeviceSelector{
					{CEL: &resourcev1.CELDeviceSelector{Expression: kube.DriverSelector}},
					{CEL: &resourcev1.CELDeviceSelector{Expression: byUUID}},
				},
			},
		}}}},
	}
}

// ClaimState says how far a slave pod's claim has got. A claim that is being deleted keeps its state for as long as its pod runs.
type ClaimState int

// The states of a claim, in order.
const (
	Missing ClaimState = iota
	Pending
	Allocated
)

func stateOf(claim *resourcev1.ResourceClaim) ClaimState {
	switch {
	case claim == nil:
		return Missing
	case claim.Status.Allocation == nil:
		return Pending
	}
	return Allocated
}

// CachedClaim returns the state of a slave pod's claim as the watch last reported it. known is false while the watch does not work.
func (n *Node) CachedClaim(slave string) (state ClaimState, known bool) {
	n.startWatching()
	n.claims.mu.Lock()
	defer n.claims.mu.Unlock()
	return n.claims.states[kube.ClaimName(slave, n.cluster.NodeName())], n.claims.synced
}

// ClaimsChanged returns a channel that is closed when the result of [Node.CachedClaim] may next change.
func (n *Node) ClaimsChanged() <-chan struct{} { return n.claims.changed.Next() }

// Claim asks the API server for the state of a slave pod's claim.
func (n *Node) Claim(ctx context.Context, slave string) (ClaimState, error) {
	claim, err := n.getClaim(ctx, kube.SlaveNamespace, kube.ClaimName(slave, n.cluster.NodeName()))
	return stateOf(claim), err
}

// getClaim returns nil if the API server says that the claim does not exist.
func (n *Node) getClaim(ctx context.Context, namespace, name string) (*resourcev1.ResourceClaim, error) {
	client, _, err := n.cluster.Connect(ctx)
	if err != nil {
		return nil, err
	}
	var claim resourcev1.ResourceClaim
	err = client.Get(ctx, path("namespaces", namespace, "resourceclaims", name), &claim)
	if kube.IsNotFound(err, "resourceclaims", name) {
		return nil, nil
	} else if err != nil || claim.Name != name { // any JSON decodes as a claim without an allocation
		return nil, explain("get a ResourceClaim", err)
	}
	return &claim, nil
}

// claimCache holds the states of this node's claims, by name.
type claimCache struct {
	mu      sync.Mutex
	states  map[string]ClaimState
	synced  bool
	changed async.Signal
}

func (c *claimCache) collection() kube.Collection[resourcev1.ResourceClaim] {
	write := func(edit func()) {
		defer c.changed.Broadcast()
		c.mu.Lock()
		defer c.mu.Unlock()
		edit()
	}
	return kube.Collection[resourcev1.ResourceClaim]{
		Kind: "ResourceClaim", Path: ClaimsPath, Select: kube.SelectByNodeLabel,
		Listed: func(list []resourcev1.ResourceClaim) {
			write(func() {
				c.states, c.synced = map[string]ClaimState{}, true
				for _, claim := range list {
					c.states[claim.Name] = stateOf(&claim)
				}
			})
		},
		Changed: func(claim *resourcev1.ResourceClaim, gone bool) {
			write(func() {
				if c.states[claim.Name] = stateOf(claim); gone {
					delete(c.states, claim.Name)
				}
			})
		},
		Broken:  func(error) { write(func() { c.synced = false }) },
		Resumed: func() { write(func() { c.synced = true }) },
	}
}
