package dra

import (
	"context"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"

	resourcev1 "k8s.io/api/resource/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/resourceslice"
)

// Devices returns the devices that the scheduler can allocate on this node, whether or not they are allocated.
// It fails if there are none, and if the driver lets several claims share a GPU. It works without [Node.Run].
func (n *Node) Devices(ctx context.Context) ([]resourceslice.Device, error) {
	published, err := n.published(ctx)
	if err != nil {
		return nil, err
	}
	var devices []resourceslice.Device
	for _, d := range published {
		if err := refuseSharing(d); err != nil {
			return nil, err
		}
		if !d.Tainted {
			devices = append(devices, d)
		}
	}
	if len(devices) == 0 {
		return nil, api.Errorf(api.ErrUnavailable, "no ResourceSlice offers a healthy GPU of this node: see `kubectl get resourceslices` and the log of NVIDIA's DRA driver, then retry")
	}
	return devices, nil
}

// refuseSharing fails for a device that overlaps with others. The kubelet's allocations would not say who may use which part of a GPU.
func refuseSharing(d resourceslice.Device) error {
	refuse := func(mode, advice string) error {
		return api.Errorf(api.ErrUnsupported, "NVIDIA's DRA driver offers %.80q %s: %s", d.Name, mode, advice)
	}
	switch {
	case d.Sharing == resourceslice.Passthrough:
		return refuse("for passthrough, so a virtual machine can take a GPU that looks free", "turn off its feature gate PassthroughSupport")
	case d.Sharing == resourceslice.MultipleAllocations:
		return refuse("to several claims at once, so a reservation would keep no other pod out", "configure it to give each device to one claim")
	case d.Sharing == resourceslice.DynamicMIG:
		return refuse("for dynamic MIG, where devices overlap and exist only while they are prepared", "turn off its feature gate DynamicMIG, and create the MIG devices beforehand")
	case d.Resource == "" || d.UUID == "":
		return refuse("as an unknown kind of device", "use a driver that offers whole GPUs or static MIG devices")
	}
	return nil
}

// UUID returns the UUID of a device that the kubelet lists by name, or "" for a dynamic MIG device, which has none.
// The answer outlives the ResourceSlice, which the kubelet deletes while the driver is down.
func (n *Node) UUID(ctx context.Context, name string) (string, error) {
	if uuid, known := n.slices.uuid(name); known {
		return uuid, nil
	}
	if _, wasSaved := n.savedUUIDs[name]; wasSaved { // a ResourceSlice overrides the saved UUIDs, if the API server answers in time
		brief, cancel := context.WithTimeout(ctx, lookupWait)
		defer cancel()
		_, _ = n.published(brief)
		n.slices.addMissing(n.savedUUIDs)
	} else if _, err := n.published(ctx); err != nil {
		return "", err
	}
	uuid, known := n.slices.uuid(name)
	if !known {
		return "", api.Errorf(api.ErrUnavailable, "a pod has the device %.80q, and no ResourceSlice says which GPU that is: check that NVIDIA's DRA driver runs on this node, then retry", name)
	}
	return uuid, nil
}

// published returns the devices in the node's ResourceSlices. It lists them if the watch does not have them.
func (n *Node) published(ctx context.Context) ([]resourceslice.Device, error) {
	n.startWatching()
	if list, synced := n.slices.read(); synced {
		return resourceslice.Devices(list), nil
	}
	client, node, err := n.cluster.Connect(ctx)
	if err != nil {
		return nil, err
	}
	var list resourcev1.ResourceSliceList
	if err := client.Get(ctx, path("resourceslices")+"?"+selectSlices(node).Encode(), &list); err != nil {
		return nil, explain("list the node's ResourceSlices", err)
	}
	n.slices.write(func() { n.slices.remember(list.Items) })
	return resourceslice.Devices(list.Items), nil
}

func selectSlices(node string) url.Values {
	return url.Values{"fieldSelector": {strings.Join([]string{
		resourcev1.ResourceSliceSelectorNodeName + "=" + node, resourcev1.ResourceSliceSelectorDriver + "=" + kube.DRADriver,
	}, ",")}}
}

// sliceCache holds the node's ResourceSlices, as the watch last reported them.
type sliceCache struct {
	mu     sync.Mutex
	byName map[string]resourcev1.ResourceSlice
	synced bool
	// uuids has every device that was ever published, by name.
	uuids map[string]string
	// changed is broadcast after each write.
	changed async.Signal
}

func (c *sliceCache) collection() kube.Collection[resourcev1.ResourceSlice] {
	return kube.Collection[resourcev1.ResourceSlice]{
		Kind: "ResourceSlice", Path: path("resourceslices"), Select: selectSlices,
		Listed: func(list []resourcev1.ResourceSlice) {
			c.write(func() {
				c.byName, c.synced = map[string]resourcev1.ResourceSlice{}, true
				for _, slice := range list {
					c.byName[slice.Name] = slice
				}
				c.remember(list)
			})
		},
		Changed: func(slice *resourcev1.ResourceSlice, gone bool) {
			c.write(func() {
				if c.byName[slice.Name] = *slice; gone {
					delete(c.byName, slice.Name)
				}
				c.remember(slices.Collect(maps.Values(c.byName)))
			})
		},
		Broken:  func(error) { c.write(func() { c.synced = false }) },
		Resumed: func() { c.write(func() { c.synced = true }) },
	}
}

func (c *sliceCache) write(edit func()) {
	defer c.changed.Broadcast()
	c.mu.Lock()
	defer c.mu.Unlock()
	edit()
}

// remember records the UUIDs in a list of slices. The caller holds the lock.
func (c *sliceCache) remember(list []resourcev1.ResourceSlice) {
	if c.uuids == nil {
		c.uuids = map[string]string{}
	}
	for _, d := range resourceslice.Devices(list) {
		c.uuids[d.Name] = d.UUID
	}
}

func (c *sliceCache) read() (list []resourcev1.ResourceSlice, synced bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.byName)), c.synced
}

func (c *sliceCache) uuid(name string) (uuid string, known bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	uuid, known = c.uuids[name]
	return uuid, known
}

func (c *sliceCache) allUUIDs() map[string]string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.uuids)
}

// addMissing adds the UUIDs of the devices that the cache does not know yet.
func (c *sliceCache) addMissing(uuids map[string]string) {
	c.write(func() {
		merged := maps.Clone(uuids)
		maps.Copy(merged, c.uuids)
		c.uuids = merged
	})
}
