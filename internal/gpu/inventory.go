package gpu

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/device"
)

const controlMinor = 255

// Inventory returns the node's GPUs by index. One that does not answer has no nodes, and hides none of the others.
func (d *Driver) Inventory() ([]device.GPU, error) {
	return withNVML(d, func() ([]device.GPU, error) {
		count, ret := d.nvml.DeviceGetCount()
		if ret != nvml.SUCCESS {
			return nil, failure("count GPUs", ret)
		}
		// Read anew each time: majors change when a module is reloaded.
		text, err := os.ReadFile(d.procDevices)
		if err != nil {
			return nil, err
		}
		major, control, err := controlNodes(parseMajors(string(text)))
		if err != nil {
			return nil, err
		}
		gpus := make([]device.GPU, count)
		for i := range gpus {
			identity, ok := d.identify(i)
			gpus[i].GPU = identity
			if ok {
				gpus[i].Nodes = []device.Node{node(fmt.Sprintf("nvidia%d", identity.Minor), major, uint32(identity.Minor))}
				gpus[i].Control = control
			}
		}
		return gpus, nil
	})
}

func (d *Driver) identify(index int) (api.GPU, bool) {
	identity := api.GPU{Index: index, Minor: -1}
	gpu, ret := d.nvml.DeviceGetHandleByIndex(index)
	if ret != nvml.SUCCESS {
		return identity, false
	}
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

// controlNodes returns the GPUs' major, and the nodes that CUDA needs beside a GPU's own.
func controlNodes(majors map[string]uint32) (major uint32, control []device.Node, err error) {
	major, ok := majors["nvidia"]
	if !ok {
		major, ok = majors["nvidia-frontend"] // its name in older drivers
	}
	if !ok {
		return 0, nil, api.Errorf(api.ErrUnavailable, "the kernel has no nvidia device: run `modprobe nvidia`")
	}
	control = []device.Node{node("nvidiactl", major, controlMinor)}
	if uvm, ok := majors["nvidia-uvm"]; ok {
		control = append(control, node("nvidia-uvm", uvm, 0), node("nvidia-uvm-tools", uvm, 1))
	}
	return major, control, nil
}

func node(name string, major, minor uint32) device.Node {
	return device.Node{Path: "/dev/" + name, Number: device.Number{Major: major, Minor: minor}}
}

// parseMajors returns the character devices of /proc/devices by name.
func parseMajors(text string) map[string]uint32 {
	majors := map[string]uint32{}
	characters, _, _ := strings.Cut(text, "Block devices:")
	for line := range strings.Lines(characters) {
		if fields := strings.Fields(line); len(fields) == 2 {
			if major, err := strconv.ParseUint(fields[0], 10, 32); err == nil {
				majors[fields[1]] = uint32(major)
			}
		}
	}
	return majors
}
