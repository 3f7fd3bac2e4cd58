package gpu

import (
	"context"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// Usage returns the present memory and utilisation of GPUs or MIG devices, by UUID. What NVML cannot say is left out.
func (d *Driver) Usage(uuids []string) map[string]api.Usage {
	usage, _ := withNVML(d, func(ctx context.Context) (map[string]api.Usage, error) {
		found, _ := eachGPU(ctx, d, uuids, func(i int) (api.Usage, error) { return d.usage(uuids[i]), nil })
		usage := map[string]api.Usage{}
		for i, uuid := range uuids {
			usage[uuid] = found[i]
		}
		return usage, nil
	})
	return usage
}

func (d *Driver) usage(uuid string) api.Usage {
	gpu, ret := d.nvml.DeviceGetHandleByUUID(uuid)
	if ret != nvml.SUCCESS {
		return api.Usage{}
	}
	usage := api.Usage{Memory: d.memory(gpu)}
	if d.has("nvmlDeviceGetUtilizationRates") {
		if rates, ret := gpu.GetUtilizationRates(); ret == nvml.SUCCESS {
			usage.UtilizationPercent = new(int(rates.Gpu))
		}
	}
	return usage
}

// memory prefers the second version of the call, since the first counts what the driver sets aside as used.
func (d *Driver) memory(gpu nvml.Device) *api.Memory {
	if d.has("nvmlDeviceGetMemoryInfo_v2") {
		if m, ret := gpu.GetMemoryInfo_v2(); ret == nvml.SUCCESS {
			return &api.Memory{UsedBytes: m.Used, TotalBytes: m.Total}
		}
	}
	if d.has("nvmlDeviceGetMemoryInfo") {
		if m, ret := gpu.GetMemoryInfo(); ret == nvml.SUCCESS {
			return &api.Memory{UsedBytes: m.Used, TotalBytes: m.Total}
		}
	}
	return nil
}
