//go:build bench

package fleet

import (
	"context"
	"sync"
	"syscall"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/devnode"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
)

// fakeKernel remembers the cgroup rules and device files of a node's containers.
// Its containers never exit, need none of the driver's files, and have no process that opens a GPU.
type fakeKernel struct{ rules, files deviceSet }

// deviceSet is a set of devices for each container.
type deviceSet struct{ members sync.Map }

type containerDevice struct {
	container string
	file      device.File
}

func (s *deviceSet) set(ref container.Ref, files []device.File, present bool) error {
	for _, file := range files {
		s.members.Store(containerDevice{ref.ID, file}, present)
	}
	return nil
}

func (s *deviceSet) has(ref container.Ref, file device.File) bool {
	present, _ := s.members.Load(containerDevice{ref.ID, file})
	return present == true
}

func (k *fakeKernel) Allow(ref container.Ref, files []device.File) error {
	return k.rules.set(ref, files, true)
}
func (k *fakeKernel) Deny(ref container.Ref, files []device.File) error {
	return k.rules.set(ref, files, false)
}
func (k *fakeKernel) MakeFiles(ref container.Ref, files []device.File) error {
	return k.files.set(ref, files, true)
}
func (k *fakeKernel) RemoveFiles(ref container.Ref, files []device.File) error {
	return k.files.set(ref, files, false)
}

func (k *fakeKernel) Allowed(ref container.Ref, files []device.File) (allowed []bool, _ error) {
	for _, file := range files {
		allowed = append(allowed, k.rules.has(ref, file))
	}
	return allowed, nil
}

func (k *fakeKernel) FileStates(ref container.Ref, files []device.File) (states []devnode.State, _ error) {
	for _, file := range files {
		state := devnode.Absent
		if k.files.has(ref, file) {
			state = devnode.Usable
		}
		states = append(states, state)
	}
	return states, nil
}

func (*fakeKernel) Prefetch(container.Ref)                        {}
func (*fakeKernel) CheckFiles(container.Ref, []device.File) error { return nil }
func (*fakeKernel) MountDriverProc(container.Ref) error           { return nil }
func (*fakeKernel) UnmountDriverProc(container.Ref) error         { return nil }
func (*fakeKernel) Uncover(container.Ref, []device.File) error    { return nil }
func (*fakeKernel) Warnings(container.Ref) []api.Warning          { return nil }

func (*fakeKernel) Inject(container.Ref) (bool, error)           { return false, nil }
func (*fakeKernel) StartInject(container.Ref)                    {}
func (*fakeKernel) Remove(container.Ref) func() error            { return func() error { return nil } }
func (*fakeKernel) Advice(container.Ref, []string) []api.Warning { return nil }

func (*fakeKernel) Locate(id string, pid int) (container.Ref, error) {
	return container.Ref{ID: id, PID: pid, Cgroup: "/" + id}, nil
}

func (*fakeKernel) Running(container.Ref) (bool, error) { return true, nil }

func (*fakeKernel) Wait(ctx context.Context, _ container.Ref) error {
	<-ctx.Done()
	return ctx.Err()
}

func (*fakeKernel) Holders(container.Ref, []container.GPUQuery) ([]api.Process, error) {
	return nil, nil
}
func (*fakeKernel) PeekHolders(container.Ref, []container.GPUQuery) ([]api.Process, error) {
	return nil, nil
}
func (*fakeKernel) AnyHolder(container.Ref, []container.GPUQuery) (bool, error)      { return false, nil }
func (*fakeKernel) Signal(container.Ref, []container.GPUQuery, syscall.Signal) error { return nil }
