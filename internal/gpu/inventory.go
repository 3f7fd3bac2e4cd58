package gpu

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/device"
)

// Inventory returns the node's GPUs by index, with its MIG devices in place of a GPU that is split.
// One that fails or hangs has no nodes, and hides none of the others.
func (d *Driver) Inventory() ([]device.GPU, error) {
	stamp := d.stamp() // first, so that a change during the look shows later
	gpus, err := d.inventory()
	d.last.Store(&memory{gpus: slices.Clone(gpus), stamp: stamp, at: time.Now()})
	return gpus, err
}

func (d *Driver) inventory() ([]device.GPU, error) {
	return withNVML(d, func(ctx context.Context) ([]device.GPU, error) {
		count, ret := d.nvml.DeviceGetCount()
		if ret != nvml.SUCCESS {
			return nil, failure("count GPUs", ret)
		}
		k, err := d.readKernel()
		if err != nil {
			return nil, err
		}
		names := make([]string, count)
		for i := range names {
			names[i] = fmt.Sprintf("GPU %d", i)
		}
		found, errs := eachGPU(ctx, d, names, func(i int) ([]device.GPU, error) { return d.devicesOf(i, k), nil })
		gpus := make([]device.GPU, 0, count)
		for i := range found {
			if errs[i] != nil {
				found[i] = []device.GPU{{GPU: api.GPU{Index: i, Minor: -1}}}
			}
			gpus = append(gpus, found[i]...)
		}
		return gpus, nil
	})
}

// devicesOf returns at least one entry for the GPU of this index.
func (d *Driver) devicesOf(index int, k kernel) []device.GPU {
	gpu, ret := d.nvml.DeviceGetHandleByIndex(index)
	if ret != nvml.SUCCESS {
		return []device.GPU{{GPU: api.GPU{Index: index, Minor: -1}}}
	}
	identity, ok := identify(gpu, index)
	if !ok {
		return []device.GPU{{GPU: identity}}
	}
	if d.isWhole(gpu) {
		return []device.GPU{{GPU: identity, Nodes: []device.Node{k.gpuNode(identity.Minor)}, Control: k.controlNodes()}}
	}
	if migs := migDevices(gpu, identity, k); len(migs) > 0 {
		return migs
	}
	return []device.GPU{{GPU: identity}} // in MIG mode, nothing runs on the GPU itself
}

func identify(gpu nvml.Device, index int) (api.GPU, bool) {
	identity := api.GPU{Index: index, Minor: -1}
	uuid, ret := gpu.GetUUID()
	if ret != nvml.SUCCESS {
		return identity, false
	}
	identity.UUID = uuid
	minor, ret := gpu.GetMinorNumber()
	if ret != nvml.SUCCESS {
		return identity, false
	}
	identity.Minor = minor
	if name, ret := gpu.GetName(); ret == nvml.SUCCESS {
		identity.Name = name
	}
	if pci, ret := gpu.GetPciInfo(); ret == nvml.SUCCESS {
		id := make([]byte, len(pci.BusId))
		for i, c := range pci.BusId {
			id[i] = byte(c)
		}
		identity.BusID = unix.ByteSliceToString(id)
	}
	return identity, true
}
