package dra

import (
	"cmp"
	"context"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"

	resourcev1 "k8s.io/api/resource/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// Device is a whole GPU or a static MIG device that the driver publishes.
type Device struct {
	UUID string
	// Profile is that of a MIG device, such as "1g.10gb". It is empty for a whole GPU.
	Profile string
}

// Devices returns the devices that the scheduler can allocate on this node, whether or not they are allocated.
// It fails if there are none, and if the driver lets several claims share a GPU. It works without [Node.Run].
func (n *Node) Devices(ctx context.Context) ([]Device, error) {
	published, err := n.published(ctx)
	if err != nil {
		return nil, err
	}
	var devices []Device
	for _, d := range published {
		if err := refuseSharing(d); err != nil {
			return nil, err
		}
		if !isTainted(d) {
			devices = append(devices, Device{UUID: attribute(d, "uuid"), Profile: attribute(d, "profile")})
		}
	}
	if len(devices) == 0 {
		return nil, api.Errorf(api.ErrUnavailable, "no ResourceSlice offers a healthy GPU of this node: see `kubectl get resourceslices` and the log of NVIDIA's DRA driver, then retry")
	}
	return devices, nil
}

// refuseSharing fails for a device that overlaps with others. The kubelet's allocations would not say who may use which part of a GPU.
func refuseSharing(d resourcev1.Device) error {
	refuse := func(mode, advice string) error {
		return api.Errorf(api.ErrUnsupported, "NVIDIA's DRA driver offers %.80q %s: %s", d.Name, mode, advice)
	}
	switch kind := attribute(d, "type"); {
	case kind == "vfio":
		return refuse("for passthrough, so a virtual machine can take a GPU that looks free", "turn off its feature gate PassthroughSupport")
	case d.AllowMultipleAllocations != nil && *d.AllowMultipleAllocations:
		return refuse("to several claims at once, so a reservation would keep no other pod out", "configure it to give each device to one claim")
	case len(d.ConsumesCounters) > 0 || kind == "mig" && attribute(d, "uuid") == "":
		return refuse("for dynamic MIG, where devices overlap and exist only while they are prepared", "turn off its feature gate DynamicMIG, and create the MIG devices beforehand")
	case kind != "gpu" && kind != "mig" || attribute(d, "uuid") == "":
		return refuse("as an unknown kind of device", "use a driver that offers whole GPUs or static MIG devices")
	}
	return nil
}

// isTainted reports whether the scheduler keeps a claim without tolerations off the device. The driver taints an unhealthy GPU.
func isTainted(d resourcev1.Device) bool {
	return slices.ContainsFunc(d.Taints, func(t resourcev1.DeviceTaint) bool {
		return t.Effect == resourcev1.DeviceTaintEffectNoSchedule || t.Effect == resourcev1.DeviceTaintEffectNoExecute
	})
}

func attribute(d resourcev1.Device, name resourcev1.QualifiedName) string {
	if value := d.Attributes[name].StringValue; value != nil {
		return *value
	}
	return ""
}

// UUID returns the UUID of a device that the kubelet lists by name, or "" for a dynamic MIG device, which has none.
// The answer outlives the ResourceSlice, which the kubelet deletes while the driver is down.
func (n *Node) UUID(ctx context.Context, name string) (string, error) {
	if uuid, known := n.slices.uuid(name); known {
		return uuid, nil
	}
	if _, err := n.published(ctx); err != nil {
		return "", err
	}
	uuid, known := n.slices.uuid(name)
	if !known {
		return "", api.Errorf(api.ErrUnavailable, "a pod has the device %.80q, and no ResourceSlice says which GPU that is: check that NVIDIA's DRA driver runs on this node, then retry", name)
	}
	return uuid, nil
}

// published returns the devices in the node's ResourceSlices. It lists them if the watch does not have them.
func (n *Node) published(ctx context.Context) ([]resourcev1.Device, error) {
	n.startWatching()
	if list, synced := n.slices.read(); synced {
		return currentDevices(list), nil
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
	return currentDevices(list.Items), nil
}

// currentDevices returns the devices by name. While a driver replaces its slices, only the newest generation counts.
func currentDevices(list []resourcev1.ResourceSlice) (devices []resourcev1.Device) {
	for _, slice := range list {
		if !slices.ContainsFunc(list, func(other resourcev1.ResourceSlice) bool {
			return other.Spec.Pool.Name == slice.Spec.Pool.Name && other.Spec.Pool.Generation > slice.Spec.Pool.Generation
		}) {
			devices = append(devices, slice.Spec.Devices...)
		}
	}
	slices.SortFunc(devices, func(a, b resourcev1.Device) int { return cmp.Compare(a.Name, b.Name) })
	return devices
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
	c.mu.Lock()
	defer c.mu.Unlock()
	edit()
}

// remember records the UUIDs in a list of slices. The caller holds the lock.
func (c *sliceCache) remember(list []resourcev1.ResourceSlice) {
	if c.uuids == nil {
		c.uuids = map[string]string{}
	}
	for _, d := range currentDevices(list) {
		c.uuids[d.Name] = attribute(d, "uuid")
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
