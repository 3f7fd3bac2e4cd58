// Package gpu asks NVIDIA's driver, through NVML, which GPUs the node has and who computes on them.
package gpu

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/stall"
)

// Where a host has what the package reads.
const (
	Library     = "libnvidia-ml.so.1"
	ProcDevices = "/proc/devices"
)

// callLimit allows for nvmlInit, which takes seconds when no persistence daemon keeps the GPUs awake.
const callLimit = 15 * time.Second

// Driver is the node's NVIDIA driver, which need not be loaded yet.
type Driver struct {
	nvml        nvml.Interface
	procDevices string
	guard       stall.Guard
	// loading guards go-nvml's count of users, which its LookupSymbol reads without a lock.
	loading sync.Mutex
}

// New returns the driver behind an NVML library, whose device majors are listed in procDevices.
func New(library, procDevices string) *Driver {
	return &Driver{nvml: nvml.New(nvml.WithLibraryPath(library)), procDevices: procDevices}
}

// Version returns the driver's version.
func (d *Driver) Version() (string, error) {
	return withNVML(d, func() (string, error) {
		version, ret := d.nvml.SystemGetDriverVersion()
		return version, failure("read the driver's version", ret)
	})
}

// Computing returns, by UUID, the processes that have a context on the GPUs.
// With an error it still returns those of the GPUs that answered.
func (d *Driver) Computing(uuids []string) (map[string][]int, error) {
	return withNVML(d, func() (map[string][]int, error) {
		pids, errs := map[string][]int{}, make([]error, len(uuids))
		for i, uuid := range uuids {
			pids[uuid], errs[i] = d.computing(uuid)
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

// has reports whether the library has a version of a function. go-nvml calls the newest that it finds.
// Symbols are bound lazily: calling one that an older driver lacks would end the daemon.
func (d *Driver) has(function string) bool {
	d.loading.Lock()
	defer d.loading.Unlock()
	return slices.ContainsFunc([]string{"", "_v2", "_v3"}, func(version string) bool {
		return d.nvml.Extensions().LookupSymbol(function+version) == nil
	})
}

func (d *Driver) open() error {
	d.loading.Lock()
	defer d.loading.Unlock()
	return initFailure(d.nvml.Init())
}

func (d *Driver) close() error {
	d.loading.Lock()
	defer d.loading.Unlock()
	return failure("shut NVML down", d.nvml.Shutdown())
}

// withNVML initialises NVML for one operation only: an open handle would keep the driver from being unloaded.
func withNVML[T any](d *Driver, operation func() (T, error)) (T, error) {
	value, err := stall.Do(&d.guard, "nvml", callLimit, func(context.Context) (value T, err error) {
		if err := d.open(); err != nil {
			return value, err
		}
		defer func() { err = errors.Join(err, d.close()) }()
		return operation()
	})
	if errors.Is(err, stall.ErrStalled) {
		err = api.Errorf(api.ErrUnavailable, "the NVIDIA driver hangs: check nvidia-smi and dmesg on the node")
	}
	return value, err
}

func initFailure(ret nvml.Return) error {
	switch ret {
	case nvml.ERROR_LIBRARY_NOT_FOUND:
		return api.Errorf(api.ErrUnavailable, "%s cannot be loaded: install the NVIDIA driver on the node", Library)
	case nvml.ERROR_LIB_RM_VERSION_MISMATCH:
		// The loader never unloads a library that the executable has bound symbols from.
		return api.Errorf(api.ErrUnavailable, "the loaded NVML does not match the kernel module: finish the driver's upgrade, then run `systemctl restart gpuhotplugd`")
	}
	return failure("initialise NVML", ret)
}

func failure(operation string, ret nvml.Return) error {
	if ret == nvml.SUCCESS {
		return nil
	}
	return api.Errorf(api.ErrUnavailable, "%s: %s: check nvidia-smi and dmesg on the node", operation, ret.Error())
}
