package testnode

import (
	"errors"
	"net/http"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// The values of [Flavour.Allocator].
const (
	DevicePlugin = "device-plugin"
	DRA          = "dra"
)

// The units that offer GPUs to the kubelet.
const (
	DevicePluginUnit = "nvidia-device-plugin"
	DRADriverUnit    = "nvidia-dra-driver"
)

const resourcePrefix = "nvidia.com/"

// UsesDRA reports whether the node's GPUs now come from the DRA driver.
func (n *Node) UsesDRA() bool { return n.usesDRA.Load() }

// AllocatorUnit returns the unit that now offers the node's GPUs.
func (n *Node) AllocatorUnit() string {
	if n.UsesDRA() {
		return DRADriverUnit
	}
	return DevicePluginUnit
}

// SwitchToDRA replaces the device plugin with the DRA driver, also for later boots. It skips the test if the driver is not installed.
func (n *Node) SwitchToDRA() {
	n.t.Helper()
	n.Part("dra-driver")
	n.Exec("systemctl", "disable", "--now", DevicePluginUnit)
	n.Await("the device plugin's GPUs are not allocatable", func() error {
		counts, err := n.allocatableFromPlugin()
		if len(counts) > 0 {
			return errors.New("the Node still has them")
		}
		return err
	})
	n.usesDRA.Store(true)
	n.enableAllocator()
}

// SwitchToDevicePlugin replaces the DRA driver with the device plugin, also for later boots. The DeviceClasses stay.
// A pod with a prepared claim cannot finish terminating without the driver.
func (n *Node) SwitchToDevicePlugin() {
	n.t.Helper()
	n.Exec("systemctl", "disable", "--now", DRADriverUnit)
	n.must(n.API(http.MethodDelete, n.slicesPath(), nil, nil)) // The kubelet would do this only after 30 s.
	n.usesDRA.Store(false)
	n.enableAllocator()
}

func (n *Node) enableAllocator() {
	n.t.Helper()
	n.Sh(`systemctl add-wants multi-user.target "$1"; systemctl start "$1"`, n.AllocatorUnit())
	n.awaitGPUs()
}

func (n *Node) awaitGPUs() {
	n.t.Helper()
	n.Await(n.AllocatorUnit()+" offers GPUs", func() error {
		counts, err := n.Allocatable()
		if err == nil && len(counts) == 0 {
			return errors.New("the node has no allocatable device")
		}
		return err
	})
}

// Allocatable counts the node's devices by resource name, such as nvidia.com/gpu or nvidia.com/mig-1g.10gb.
// It reads the ResourceSlices on a node with DRA, and the Node's status otherwise.
func (n *Node) Allocatable() (map[string]int64, error) {
	if !n.UsesDRA() {
		return n.allocatableFromPlugin()
	}
	devices, err := n.DRADevices()
	counts := map[string]int64{}
	for _, device := range devices {
		counts[device.Resource]++
	}
	return counts, err
}

func (n *Node) allocatableFromPlugin() (map[string]int64, error) {
	var node corev1.Node
	err := n.API(http.MethodGet, "/api/v1/nodes/"+n.Name, nil, &node)
	counts := map[string]int64{}
	for name, quantity := range node.Status.Allocatable {
		if strings.HasPrefix(string(name), resourcePrefix) && !quantity.IsZero() {
			counts[string(name)] = quantity.Value()
		}
	}
	return counts, err
}
