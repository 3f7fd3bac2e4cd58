package reserve

import (
	"context"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
)

// DevicePlugin reserves the GPUs of a node that uses NVIDIA's device plugin.
type DevicePlugin struct{ Slaves SlaveCreator }

// Reserve creates slave pods until each want has a device. A pod cannot ask the device plugin for a particular device,
// so a pod that gets an unsuitable one stays until the end, which keeps the next pod from getting the same.
func (d DevicePlugin) Reserve(ctx context.Context, req Request) (Result, error) {
	result := Result{Devices: make([]ReservedDevice, len(req.Wants))}
	for free := req.Free; ; {
		unmet := unmetWants(req, result.Devices, free)
		if len(unmet) == 0 || len(unmet) > len(free) {
			break
		}
		pods, size := podsFor(req, len(unmet))
		async.ReportProgress(ctx, "waiting for the scheduler and the kubelet to admit "+advice.CountOf(pods, "slave pod"))
		created, err := d.Slaves.CreateSlaves(ctx, req.Spec, pods, size)
		for _, r := range created {
			result.Slaves, result.Devices = append(result.Slaves, r.Slave), assign(req, result.Devices, r)
			free = withoutIDs(free, r.DeviceIDs)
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

// CheckRoom implements [Reserver].
func (d DevicePlugin) CheckRoom(ctx context.Context, req Request) error {
	pods, size := podsFor(req, len(req.Wants))
	return d.Slaves.CheckRoom(ctx, req.Spec, pods, size)
}

// DryRun implements [Reserver].
func (d DevicePlugin) DryRun(ctx context.Context, req Request) error {
	_, size := podsFor(req, len(req.Wants))
	return d.Slaves.DryRun(ctx, req.Spec, size)
}

// podsFor returns how many slave pods are to reserve n devices, and the devices in each. A gang gets a single pod, so that the
// plugin can choose GPUs that are linked. That is not possible if some device must be avoided, and GKE's plugin refuses it for shares.
func podsFor(req Request, n int) (pods, size int) {
	if req.Spec.Gang != "" && !req.Selective && !slices.ContainsFunc(req.Free, device.IsGKEShare) {
		return 1, n
	}
	return n, 1
}
