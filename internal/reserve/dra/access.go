package dra

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// lookupWait is how long a list of allocations waits for new claims to be read. A revocation can depend on that list,
// so it must not wait for an API server that is down.
const lookupWait = 300 * time.Millisecond

// access is the way in which a claim has a device. Only the claim says that, and the kubelet does not.
type access int

const (
	unknownAccess access = iota
	exclusiveAccess
	adminAccess
)

// accessCache has the access to each prepared device, so that its claim is read only once.
type accessCache struct {
	devices sync.Map
	lookups singleflight.Group
}

// accessTo returns unknownAccess if ctx ends first. The lookup then goes on, for the next call.
func (n *Node) accessTo(ctx context.Context, d preparedDevice) access {
	if d.namespace == kube.SlaveNamespace {
		return exclusiveAccess
	}
	if _, known := n.access.devices.Load(d); !known {
		select {
		case <-ctx.Done():
		case <-n.access.lookups.DoChan(fmt.Sprint(d), func() (any, error) { return nil, n.lookUpAccess(context.WithoutCancel(ctx), d) }):
		}
	}
	cached, _ := n.access.devices.Load(d)
	found, _ := cached.(access)
	return found
}

// lookUpAccess stores unknownAccess for a claim that no longer has the device, since asking again would not help.
func (n *Node) lookUpAccess(ctx context.Context, d preparedDevice) error {
	claim, err := n.getClaim(ctx, d.namespace, d.claim)
	if err != nil {
		return err
	}
	found := unknownAccess
	for _, r := range allocatedGPUs(claim) {
		switch {
		case r.Device != d.name:
		case r.AdminAccess == nil || !*r.AdminAccess:
			found = exclusiveAccess
		case found == unknownAccess:
			found = adminAccess
		}
	}
	n.access.devices.Store(d, found)
	return nil
}

func (c *accessCache) keepOnly(listed []preparedDevice) {
	for d := range c.devices.Range {
		if !slices.Contains(listed, d.(preparedDevice)) {
			c.devices.Delete(d)
		}
	}
}
