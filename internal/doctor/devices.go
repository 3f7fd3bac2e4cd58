package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

// devices returns what the device plugin or the DRA driver offers, or nil if the kubelet cannot list it.
func (c checker) devices(ctx context.Context) ([]reserve.Device, findings) {
	offered, err := c.parts.Pool.Allocatable(ctx)
	if err != nil {
		return nil, fail(explain(err))
	}
	if offered == nil {
		return nil, warn("the kubelet is too old to list what the device plugin offers", "upgrade it to Kubernetes 1.23 or later")
	}
	var resources []string
	for _, d := range offered {
		resources = append(resources, d.Resource)
	}
	offer := fmt.Sprintf("%d as %s", len(offered), strings.Join(slices.Compact(resources), ", "))
	if class := c.parts.Pool.DeviceClass(reserve.Spec{Resource: offered[0].Resource}); class != "" {
		return offered, ok("the node uses DRA instead, which offers %s; the default DeviceClass is %s", offer, class)
	}
	return offered, ok("it offers %s", offer)
}

// offeredGPUs compares the GPUs that NVML sees with the devices that the node offers.
func (c checker) offeredGPUs(inventory []device.GPU, offered []reserve.Device) findings {
	if offered == nil {
		return nil
	}
	source, remedy := "the device plugin", "look for an Xid error in the device plugin's log and for a MIG strategy that does not fit the GPUs, then restart the plugin"
	if c.parts.Pool.DeviceClass(reserve.Spec{}) != "" {
		source, remedy = "the DRA driver", "look for an Xid error in the DRA driver's log and for taints in the node's ResourceSlice, then restart the driver"
	}
	var found findings
	unoffered := slices.DeleteFunc(slices.Clone(inventory), func(gpu device.GPU) bool {
		return slices.ContainsFunc(offered, func(d reserve.Device) bool { return gpu.Is(d.ID) })
	})
	if len(unoffered) > 0 {
		found = warn(fmt.Sprintf("%s advertises %d of the %d GPUs that NVML sees, and not %s", source, len(inventory)-len(unoffered), len(inventory), names(unoffered)), remedy)
	}
	var unknown []string
	for _, d := range offered {
		if !slices.ContainsFunc(inventory, func(gpu device.GPU) bool { return gpu.Is(d.ID) }) {
			unknown = append(unknown, d.ID)
		}
	}
	if len(unknown) > 0 {
		found = append(found, warn(source+" advertises devices that NVML cannot use: "+strings.Join(unknown, ", "), checkDriver+", then restart "+source)...)
	}
	return found.or(ok("%s and NVML agree", source))
}
