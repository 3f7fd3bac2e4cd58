package reconcile

import (
	"context"
	"log/slog"
	"syscall"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/cri"
	"github.com/gpuhotplug/gpuhotplug/internal/devnode"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Dependencies are what a [Reconciler] calls. Every call has a timeout of its own.
type Dependencies struct {
	Ledger    *ledger.Ledger
	Pods      reserve.PodChecker
	Runtime   Runtime
	Slaves    Slaves
	Driver    Driver
	Devices   Devices
	Processes Processes
	Files     Files
	// IsReserving reports whether slave pods are being created for a container.
	IsReserving func(target.Target) bool
	// KeepForQueue returns those of the released slave pods that waiting requests take over. They are not deleted.
	KeepForQueue func(ctx context.Context, slaves []string) []string
	Events       target.Recorder
	Uptime       func() ledger.Uptime
	Log          *slog.Logger
}

// Runtime is the container runtime.
type Runtime interface {
	Running(context.Context, target.Target) (cri.Container, bool, error)
}

// Slaves are the node's slave pods and their devices. See [reserve.Pool].
type Slaves interface {
	Slaves(context.Context) (map[string]reserve.Slave, error)
	CachedSlaves() (map[string]reserve.Slave, error)
	Changed() <-chan struct{}
	Allocations(context.Context) (reserve.Allocations, error)
	OwnerGone(context.Context, reserve.Slave) (bool, error)
	Relabel(ctx context.Context, slave string, spec reserve.Spec) error
	Release(ctx context.Context, slaves []string) (released []string, err error)
}

// Driver is the GPUs' driver.
type Driver interface {
	Inventory() ([]device.GPU, error)
	// Majors reads the kernel's device numbers, and never waits for NVML.
	Majors() (map[string]uint32, error)
	// Computing returns the PIDs that the driver lists for each GPU. A key without PIDs means that the GPU is unused,
	// and a missing key that its users are unknown. The keys that are present count even when there is an error.
	Computing(uuids []string) (map[string][]int, error)
	Activity(uuid string, since time.Time) (device.Activity, error)
}

// Devices are a container's cgroup rules and device files. See [container.Host].
type Devices interface {
	Prefetch(container.Ref)
	Allowed(container.Ref, []device.File) ([]bool, error)
	Allow(container.Ref, []device.File) error
	Deny(container.Ref, []device.File) error
	FileStates(container.Ref, []device.File) ([]devnode.State, error)
	MakeFiles(container.Ref, []device.File) error
	RemoveFiles(container.Ref, []device.File) error
	CheckFiles(container.Ref, []device.File) error
	MountDriverProc(container.Ref) error
	UnmountDriverProc(container.Ref) error
	Uncover(ref container.Ref, keep []device.File) error
	Warnings(container.Ref) []api.Warning
}

// Files are the driver's libraries and tools in a container. See [container.Files].
type Files interface {
	Inject(container.Ref) (changed bool, err error)
	StartInject(container.Ref)
	Remove(container.Ref) (wait func() error)
	Advice(ref container.Ref, uuids []string) []api.Warning
}

// Processes are a container's processes. See [container.Host].
type Processes interface {
	Locate(id string, pid int) (container.Ref, error)
	Running(container.Ref) (bool, error)
	Wait(context.Context, container.Ref) error
	Holders(container.Ref, []container.GPUQuery) ([]api.Process, error)
	PeekHolders(container.Ref, []container.GPUQuery) ([]api.Process, error)
	AnyHolder(container.Ref, []container.GPUQuery) (bool, error)
	Signal(container.Ref, []container.GPUQuery, syscall.Signal) error
}
