package container

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cgroup"
	"github.com/gpuhotplug/gpuhotplug/internal/device"
	"github.com/gpuhotplug/gpuhotplug/internal/holder"
)

// settleRounds is how often we look at newly forked processes before we freeze them to get a whole picture.
const settleRounds = 4

// Sought is a GPU whose holders are looked for.
type Sought struct {
	UUID  string
	Nodes []device.Node
	// Computing are the PIDs for which the driver has a context on the GPU.
	Computing []int
}

// Holders returns the processes that hold the GPUs by the container's grant.
// It looks in the whole pod, since a descriptor can be passed to a sidecar, and also after the container has ended.
func (h *Host) Holders(ref Ref, gpus []Sought) ([]api.Process, error) {
	own := h.cgroups.Group(ref.Cgroup)
	return bounded(h, ref, "processes", func(ctx context.Context) ([]api.Process, error) {
		found, settled, err := search(own.Parent(), own, gpus)
		if err == nil && !settled {
			err = own.Parent().WhileFrozen(ctx, func() (err error) {
				found, settled, err = search(own.Parent(), own, gpus)
				return err
			})
		}
		if err == nil && !settled && len(found) == 0 {
			err = api.Errorf(api.ErrUnavailable, "the pod starts processes faster than they can be checked for GPUs: retry")
		}
		return found, err
	})
}

// Signal sends sig to the container's own processes that hold the GPUs.
// They are frozen meanwhile, so that none gets away by forking.
func (h *Host) Signal(ref Ref, gpus []Sought, sig unix.Signal) error {
	own := h.cgroups.Group(ref.Cgroup)
	return boundedErr(h, ref, "processes", func(ctx context.Context) error {
		return own.WhileFrozen(ctx, func() error {
			found, _, err := search(own, own, gpus)
			if err != nil {
				return err
			}
			return signal(ctx, own, found, sig)
		})
	})
}

// signal pins each process before it checks that the cgroup has its PID, so a reused PID is never hit.
func signal(ctx context.Context, own cgroup.Group, processes []api.Process, sig unix.Signal) error {
	pidfds := map[int]int{}
	defer func() {
		for _, fd := range pidfds {
			_ = unix.Close(fd)
		}
	}()
	for _, p := range processes {
		if _, ok := pidfds[p.PID]; ok {
			continue
		}
		fd, err := unix.PidfdOpen(p.PID, 0)
		if errors.Is(err, unix.ESRCH) {
			continue
		} else if err != nil {
			return fmt.Errorf("open process %d: %w", p.PID, err)
		}
		pidfds[p.PID] = fd
	}
	members, err := own.Procs()
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return err
	}
	for pid, fd := range pidfds {
		if _, ok := members[pid]; !ok {
			continue
		}
		if failure := unix.PidfdSendSignal(fd, sig, nil, 0); failure != nil && !errors.Is(failure, unix.ESRCH) {
			err = errors.Join(err, fmt.Errorf("signal process %d: %w", pid, failure))
		}
	}
	return err
}

// search looks at every process within a cgroup. It is settled once a listing shows none that it has not seen:
// until then, a holder may have handed its descriptor to a child and gone.
func search(within, own cgroup.Group, gpus []Sought) (found []api.Process, settled bool, err error) {
	var numbers []device.Number
	for _, gpu := range gpus {
		numbers = append(numbers, device.Numbers(gpu.Nodes)...)
	}
	scanner := holder.NewScanner(numbers)
	seen := map[int]bool{}
	for round := 0; round < settleRounds && !settled; round++ {
		procs, err := within.Procs()
		if err != nil {
			return nil, false, err
		}
		settled = true
		for pid, group := range procs {
			if seen[pid] {
				continue
			}
			seen[pid], settled = true, false
			holds, err := examine(scanner, pid, group, !own.Contains(group), gpus)
			if err != nil {
				return nil, false, err
			}
			found = append(found, holds...)
		}
	}
	slices.SortStableFunc(found, func(a, b api.Process) int { return cmp.Compare(a.PID, b.PID) })
	return found, settled, nil
}

// examine returns an entry for each GPU that one process holds.
func examine(scanner *holder.Scanner, pid int, group cgroup.Group, foreign bool, gpus []Sought) ([]api.Process, error) {
	held, err := scanner.Held(pid)
	if err != nil {
		return nil, err
	}
	var holds []api.Process
	for _, gpu := range gpus {
		numbers := device.Numbers(gpu.Nodes)
		computing := slices.Contains(gpu.Computing, pid)
		if !computing && !slices.ContainsFunc(numbers, func(d device.Number) bool { return slices.Contains(held, d) }) {
			continue
		}
		if foreign {
			// A privileged sidecar, say, has the GPU by its own right and not by our grant.
			allowed, err := group.Allowed(numbers)
			if err != nil {
				return nil, err
			}
			if !slices.Contains(allowed, false) {
				continue
			}
		}
		p := api.Process{PID: pid, GPU: gpu.UUID, Computing: computing, Foreign: foreign}
		p.ContainerPID, p.Command = holder.Describe(pid)
		holds = append(holds, p)
	}
	return holds, nil
}
