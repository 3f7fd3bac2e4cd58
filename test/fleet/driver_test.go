//go:build bench

package fleet

import (
	"fmt"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
)

const (
	gpusPerNode = 8
	nvidiaMajor = 195
	uvmMajor    = 510
)

// fakeDriver has healthy GPUs that no process uses.
type fakeDriver []device.GPU

func newFakeDriver(node int) (gpus fakeDriver) {
	for i := range gpusPerNode {
		gpus = append(gpus, device.GPU{
			GPU:   api.GPU{UUID: fmt.Sprintf("GPU-%08x-0000-4000-8000-%012x", i, node), Index: i, Minor: i, Name: "Simulated GPU"},
			Files: []device.File{{Path: fmt.Sprint("/dev/nvidia", i), Number: device.Number{Major: nvidiaMajor, Minor: uint32(i)}}},
			Control: []device.File{
				{Path: "/dev/nvidiactl", Number: device.Number{Major: nvidiaMajor, Minor: 255}},
				{Path: "/dev/nvidia-uvm", Number: device.Number{Major: uvmMajor}},
				{Path: "/dev/nvidia-uvm-tools", Number: device.Number{Major: uvmMajor, Minor: 1}},
			},
		})
	}
	return gpus
}

func (d fakeDriver) uuids() (uuids []string) {
	for _, gpu := range d {
		uuids = append(uuids, gpu.UUID)
	}
	return uuids
}

func (d fakeDriver) Inventory() ([]device.GPU, error)            { return d, nil }
func (d fakeDriver) InventoryFor([]string) ([]device.GPU, error) { return d, nil }
func (fakeDriver) Majors() (map[string]uint32, error) {
	return map[string]uint32{"nvidia": nvidiaMajor, "nvidia-uvm": uvmMajor}, nil
}
func (fakeDriver) Activity(string, time.Time) (device.Activity, error) {
	return device.Activity{Known: true}, nil
}

func (fakeDriver) Computing(uuids []string) (map[string][]int, error) {
	users := map[string][]int{}
	for _, uuid := range uuids {
		users[uuid] = nil
	}
	return users, nil
}
