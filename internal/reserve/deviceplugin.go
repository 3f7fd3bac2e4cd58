package reserve

import (
	"context"
	"fmt"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
)

// Request asks for one device for each of Wants.
type Request struct {
	Spec Spec
	// Wants has a function for each device, which reports whether a device ID would do.
	Wants []func(id string) bool
	// Free has the IDs of the resource's unallocated devices, including those that would not do.
	Free []string
	// Selective says that some of the free devices would not do. The request may then hold all of them for a moment.
	Selective bool
}

// Result is what a [Request] got. It is also valid after an error, since slave pods may exist then.
type Result struct {
	// Devices has an entry for each of the request's Wants. The entry is zero if no device was reserved for it.
	Devices []ReservedDevice
	// Slaves has every slave pod that may have been created. The caller releases those that it does not keep.
	Slaves []string
}

// ReservedDevice is a device and the slave pod that holds it.
type ReservedDevice struct{ Slave, ID string }

// SlaveCreator creates slave pods that request a number of devices. [Pool] implements it.
type SlaveCreator interface {
	CreateSlaves(ctx context.Context, spec Spec, pods, gpusEach int) ([]Reservation, error)
	CheckRoom(ctx context.Context, spec Spec, pods, gpusEach int) error
	DryRun(ctx context.Context, spec Spec, gpus int) error
}

// DevicePlugin reserves the GPUs of a node that uses NVIDIA's device plugin.
type DevicePlugin struct{ Slaves SlaveCreator }

// Reserve creates slave pods until each want has a device. A pod cannot ask the device plugin for a particular device,
// so a pod that gets an unsuitable one stays until the end, which keeps the next pod from getting the same.
func (d DevicePlugin) Reserve(ctx context.Context, req Request) (Result, error) {
	result := Result{Devices: make([]ReservedDevice, len(req.Wants))}
	for free := slices.Clone(req.Free); ; {
		unmet := unmetWants(req, result.Devices, free)
		if len(unmet) == 0 || len(unmet) > len(free) {
			break
		}
		pods, size := podsFor(req, len(unmet))
		async.ReportProgress(ctx, "waiting for the scheduler and the kubelet to admit "+CountOf(pods, "slave pod"))
		created, err := d.Slaves.CreateSlaves(ctx, req.Spec, pods, size)
		for _, r := range created {
			result.Slaves = append(result.Slaves, r.Slave)
			if free = slices.DeleteFunc(free, func(id string) bool { return slices.Contains(r.DeviceIDs, id) }); err == nil {
				result.Devices = assign(req, result.Devices, r)
			}
		}
		if err != nil {
			return result, err
		}
	}
	if slices.Contains(result.Devices, ReservedDevice{}) {
		return result, api.Errorf(api.ErrUnavailable, "the device plugin has not allocated every GPU that is needed: retry")
	}
	return result, nil
}

// CheckRoom fails if the scheduler would refuse the request's slave pods. It creates none.
func (d DevicePlugin) CheckRoom(ctx context.Context, req Request) error {
	pods, size := podsFor(req, len(req.Wants))
	return d.Slaves.CheckRoom(ctx, req.Spec, pods, size)
}

// DryRun fails if the API server would refuse the request's slave pods. It creates none.
func (d DevicePlugin) DryRun(ctx context.Context, req Request) error {
	_, size := podsFor(req, len(req.Wants))
	return d.Slaves.DryRun(ctx, req.Spec, size)
}

// unmetWants returns the wants that have no device yet, and that a free device could still satisfy.
func unmetWants(req Request, devices []ReservedDevice, free []string) (unmet []int) {
	for i, accepts := range req.Wants {
		if devices[i] == (ReservedDevice{}) && slices.ContainsFunc(free, accepts) {
			unmet = append(unmet, i)
		}
	}
	return unmet
}

// podsFor returns how many slave pods are to reserve n devices, and the devices in each. A gang gets a single pod, so that the
// plugin can choose GPUs that are linked. That is not possible if some device must be avoided, and GKE's plugin refuses it for shares.
func podsFor(req Request, n int) (pods, size int) {
	if req.Spec.Gang != "" && !req.Selective && !slices.ContainsFunc(req.Free, device.IsGKEShare) {
		return 1, n
	}
	return n, 1
}

// assign gives the devices of one slave pod to wants that have none, but only if every one of its devices is wanted.
func assign(req Request, devices []ReservedDevice, r Reservation) []ReservedDevice {
	next := slices.Clone(devices)
	for _, id := range r.DeviceIDs {
		unmet := unmetWants(req, next, []string{id})
		if len(unmet) == 0 {
			return devices
		}
		next[unmet[0]] = ReservedDevice{Slave: r.Slave, ID: id}
	}
	return next
}

// CountOf returns a number with its noun, such as "1 GPU" or "2 slave pods".
func CountOf(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}
