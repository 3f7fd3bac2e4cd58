package gpu

import (
	"context"
	"errors"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// Computing returns, by UUID, the processes that have a context on the GPUs or MIG devices.
// With an error it still returns those of the GPUs that answered.
func (d *Driver) Computing(uuids []string) (map[string][]int, error) {
	return withNVML(d, func(ctx context.Context) (map[string][]int, error) {
		lists, errs := eachGPU(ctx, d, uuids, func(i int) ([]int, error) { return d.computing(uuids[i]) })
		pids := map[string][]int{}
		for i, uuid := range uuids {
			pids[uuid] = lists[i]
		}
		return pids, errors.Join(errs...)
	})
}

func (d *Driver) computing(uuid string) ([]int, error) {
	gpu, ret := d.nvml.DeviceGetHandleByUUID(uuid)
	if ret != nvml.SUCCESS {
		return nil, failure("find "+uuid, ret)
	}
	var pids []int
	for symbol, list := range map[string]func() ([]nvml.ProcessInfo, nvml.Return){
		"nvmlDeviceGetComputeRunningProcesses":    gpu.GetComputeRunningProcesses,
		"nvmlDeviceGetGraphicsRunningProcesses":   gpu.GetGraphicsRunningProcesses,
		"nvmlDeviceGetMPSComputeRunningProcesses": gpu.GetMPSComputeRunningProcesses,
	} {
		if !d.has(symbol) {
			continue
		}
		processes, ret := list()
		if ret != nvml.SUCCESS && ret != nvml.ERROR_NOT_SUPPORTED {
			return nil, failure("list the processes of "+uuid, ret)
		}
		for _, p := range processes {
			pids = append(pids, int(p.Pid))
		}
	}
	slices.Sort(pids)
	return slices.Compact(pids), nil
}
