package reserve

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// This file finds out whether the node uses the device plugin or DRA, and describes the devices of both in the same terms.

// Allocatable returns the healthy devices, allocated or not, or nil if the kubelet is too old to tell. It fails when there are none,
// for example while the device plugin or the DRA driver restarts, and when the GPUs are managed in a way that we do not support.
func (p *Pool) Allocatable(ctx context.Context) ([]Device, error) {
	devices, usesDRA, err := p.detect(ctx)
	if err != nil || !usesDRA {
		return devices, err
	}
	published, err := p.dra.Devices(ctx)
	for _, d := range published {
		devices = append(devices, Device{Resource: d.Resource, ID: d.UUID})
	}
	return sortDevices(devices), err
}

var errBothKinds = api.Errorf(api.ErrUnsupported,
	"both NVIDIA's device plugin and its DRA driver offer this node's GPUs, so the scheduler can give one GPU to two pods: stop one of them")

// detect finds out what offers the node's GPUs. If that is the device plugin, it returns the plugin's devices.
func (p *Pool) detect(ctx context.Context) (devices []Device, usesDRA bool, err error) {
	devices, err = p.kubelet.Allocatable(ctx)
	noPlugin, usesDRA := errors.Is(err, errNoPluginDevices), p.dra.DriverRuns()
	switch {
	case noPlugin && !usesDRA && p.dra.DriverHasRun():
		return nil, false, api.Errorf(api.ErrUnavailable, "NVIDIA's DRA driver is not running on this node, and no device plugin offers a GPU: start one of them, then retry")
	case err == nil && usesDRA:
		return nil, false, errBothKinds
	case err != nil && (!noPlugin || !usesDRA):
		return nil, false, err
	}
	p.usesDRA.Store(usesDRA)
	return devices, usesDRA, nil
}

// CanPreempt reports whether the scheduler preempts pods to get a slave pod its GPUs. It never does so for a claim.
func (p *Pool) CanPreempt() bool { return !p.usesDRA.Load() }

// Allocations returns which container has which GPU, from the device plugin or through a claim.
// Each call also makes the kubelet garbage-collect its device state, so do not call it in a tight loop.
func (p *Pool) Allocations(ctx context.Context) (Allocations, error) {
	reply, err := p.kubelet.list(ctx)
	if err != nil {
		return nil, err
	}
	uses, err := p.dra.Uses(ctx, reply.GetPodResources())
	// After a change to the device plugin, a pod with a claim can be left behind for good. It must not hide all other allocations.
	if err != nil && !p.hasChangedToPlugin(ctx) {
		return nil, err
	}
	var claimed Allocations
	for _, use := range uses {
		claimed = append(claimed, Allocation{DeviceID: use.UUID, Namespace: use.Namespace, Pod: use.Pod, Container: use.Container, Unconfirmed: use.Unconfirmed})
	}
	fromPlugin := pluginAllocations(reply, isGPU)
	// The scheduler counts the device plugin's GPUs and DRA's separately. So a slave pod that has a GPU from one of them
	// does not keep an ordinary pod from getting the same GPU from the other.
	return slices.Concat(fromPlugin.withoutConflictingSlaves(claimed), claimed.withoutConflictingSlaves(fromPlugin)), nil
}

// withoutConflictingSlaves leaves out each slave pod whose GPU is also allocated to an ordinary pod in others.
func (all Allocations) withoutConflictingSlaves(others Allocations) Allocations {
	return slices.DeleteFunc(slices.Clone(all), func(a Allocation) bool {
		return a.Slave() != "" && slices.ContainsFunc(others, func(b Allocation) bool { return b.Slave() == "" && b.DeviceID == a.DeviceID })
	})
}

// CountClaimed is [dra.Node.CountClaimed].
func (p *Pool) CountClaimed(ctx context.Context, pod *corev1.Pod, c corev1.Container) (int, error) {
	if !p.dra.DriverHasRun() { // the pod's claims must be for other drivers, and the daemon may lack the permission to read them
		return 0, nil
	}
	return p.dra.CountClaimed(ctx, pod, c)
}
