// Package gpu asks NVIDIA's driver, through NVML, which GPUs the node has and who computes on them.
package gpu

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/stall"
)

const (
	// callLimit allows for nvmlInit, which takes seconds when no persistence daemon keeps the GPUs awake.
	callLimit = 15 * time.Second
	// gpuLimit is how much of that one GPU may take.
	gpuLimit = 10 * time.Second
)

// Driver is the node's NVIDIA driver, which need not be loaded yet.
type Driver struct {
	root, setting string
	guard         stall.Guard
	// loading guards go-nvml's count of users, which its LookupSymbol reads without a lock.
	loading sync.Mutex
	// nvml and library are set by the first load, for good: the process stays bound to that library.
	nvml    nvml.Interface
	library string

	last atomic.Pointer[memory]
	// relied has a value when last has stood in for the driver.
	relied chan struct{}
}

// New returns the driver of the host whose files are under root. library is NVML's path, or empty to search for it.
func New(root, library string) *Driver {
	return &Driver{root: root, setting: library, relied: make(chan struct{}, 1)}
}

// Describe returns the driver's version, where its NVML was found, and whether nvidia-uvm is missing.
func (d *Driver) Describe() (string, error) {
	return withNVML(d, func(context.Context) (string, error) {
		version, ret := d.nvml.SystemGetDriverVersion()
		if ret != nvml.SUCCESS {
			return "", failure("read the driver's version", ret)
		}
		k, err := d.readKernel()
		if err != nil {
			return "", err
		}
		text := version + " at " + d.library
		if _, ok := k.majors["nvidia-uvm"]; !ok {
			text += "; nvidia-uvm, which CUDA needs, is not loaded: run `modprobe nvidia-uvm`"
		}
		return text, nil
	})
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

// open does not use NVML_INIT_FLAG_NO_ATTACH to get past a GPU that hangs. The plain call is documented to leave
// the GPUs alone already, and with the flag, drivers before 590.37 count none.
func (d *Driver) open() error {
	d.loading.Lock()
	defer d.loading.Unlock()
	if d.nvml != nil {
		return initFailure(d.nvml.Init())
	}
	library := d.setting
	if library == "" {
		library = findLibrary(d.root)
	}
	loaded := nvml.New(nvml.WithLibraryPath(library))
	ret := loaded.Init()
	if ret == nvml.ERROR_LIBRARY_NOT_FOUND {
		return api.Errorf(api.ErrUnavailable, "%s cannot be loaded: install the NVIDIA driver on the node, or set nvml_library in the config file", library)
	}
	d.nvml, d.library = loaded, library
	return initFailure(ret)
}

func (d *Driver) close() error {
	d.loading.Lock()
	defer d.loading.Unlock()
	return failure("shut NVML down", d.nvml.Shutdown())
}

// withNVML initialises NVML for one operation only: an open handle would keep the driver from being unloaded.
func withNVML[T any](d *Driver, operation func(context.Context) (T, error)) (T, error) {
	return guarded(d, "the NVIDIA driver", callLimit, operation)
}

// eachGPU asks the GPUs of these names side by side, within an operation. One that hangs costs the wait once,
// and then fails at once until its call returns.
func eachGPU[T any](ctx context.Context, d *Driver, names []string, ask func(i int) (T, error)) ([]T, []error) {
	deadline, _ := ctx.Deadline()
	limit := min(gpuLimit, time.Until(deadline)-time.Second) // or the whole driver would count as hung
	values, errs := make([]T, len(names)), make([]error, len(names))
	var asking sync.WaitGroup
	for i, name := range names {
		asking.Go(func() {
			values[i], errs[i] = guarded(d, name, limit, func(context.Context) (T, error) { return ask(i) })
		})
	}
	asking.Wait()
	return values, errs
}

// guarded gives each call its own count on NVML, so that the library is not shut down under one that is stuck.
func guarded[T any](d *Driver, name string, limit time.Duration, call func(context.Context) (T, error)) (T, error) {
	value, err := stall.Do(&d.guard, name, limit, func(ctx context.Context) (value T, err error) {
		if err := d.open(); err != nil {
			return value, err
		}
		defer func() { err = errors.Join(err, d.close()) }()
		return call(ctx)
	})
	if errors.Is(err, stall.ErrStalled) {
		err = api.Errorf(api.ErrUnavailable, "%s hangs: check nvidia-smi and dmesg on the node", name)
	}
	return value, err
}

func initFailure(ret nvml.Return) error {
	if ret == nvml.ERROR_LIB_RM_VERSION_MISMATCH || ret == nvml.ERROR_LIBRARY_NOT_FOUND {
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
