package gpu

import (
	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/device"
)

// isWhole reports whether the GPU is known not to be in MIG mode.
func (d *Driver) isWhole(gpu nvml.Device) bool {
	if !d.has("nvmlDeviceGetMigMode") { // the other calls of this file came with it
		return true
	}
	mode, _, ret := gpu.GetMigMode()
	return ret == nvml.ERROR_NOT_SUPPORTED || ret == nvml.SUCCESS && mode == nvml.DEVICE_MIG_DISABLE
}

// migDevices returns a GPU's MIG devices, each with its parent's index, minor and bus ID.
func migDevices(gpu nvml.Device, parent api.GPU, k kernel) (devices []device.GPU) {
	slots, ret := gpu.GetMaxMigDeviceCount()
	if ret != nvml.SUCCESS {
		return nil
	}
	for slot := range slots {
		mig, ret := gpu.GetMigDeviceHandleByIndex(slot)
		if ret != nvml.SUCCESS { // any slot may be empty
			continue
		}
		found := device.GPU{GPU: parent}
		if found.UUID, ret = mig.GetUUID(); ret != nvml.SUCCESS {
			continue
		}
		if name, ret := mig.GetName(); ret == nvml.SUCCESS {
			found.Name = name
		}
		gi, giRet := mig.GetGpuInstanceId()
		ci, ciRet := mig.GetComputeInstanceId()
		if giRet == nvml.SUCCESS && ciRet == nvml.SUCCESS {
			found.Nodes = k.migNodes(parent.Minor, gi, ci)
		}
		if found.Nodes != nil {
			found.Control = k.controlNodes()
		}
		devices = append(devices, found)
	}
	return devices
}
