package accessaudit

import (
	"context"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// allocations say which GPUs each container is entitled to, directly or through a slave pod.
type allocations struct {
	kubelet reserve.Allocations
	// slaveTargets maps the name of a slave pod to the container for which it reserves a GPU.
	slaveTargets map[string]target.Target
}

func (a *Auditor) readAllocations(ctx context.Context) (allocations, error) {
	kubelet, err := a.parts.Pool.Allocations(ctx)
	if err != nil {
		return allocations{}, err
	}
	slaveTargets := map[string]target.Target{}
	state := a.parts.Ledger.View()
	if state.Rebuilding {
		slaves, err := a.parts.Pool.Slaves(ctx)
		if err != nil {
			return allocations{}, err
		}
		for name, slave := range slaves {
			slaveTargets[name] = slave.Target
		}
	}
	for _, attachment := range state.Attachments {
		if attachment.SlavePod != "" {
			slaveTargets[attachment.SlavePod] = attachment.Target
		}
	}
	return allocations{kubelet: kubelet, slaveTargets: slaveTargets}, nil
}

// unexpected returns those of the accessible GPUs that the kubelet has allocated neither to the container nor to its slave pods.
// An attachment in the ledger is not enough: if its slave pod was deleted while the daemon was down, the access has no reservation.
func (all allocations) unexpected(c containerInfo, accessible []device.GPU) []device.GPU {
	listed := 0
	for _, a := range all.kubelet {
		own := a.Namespace == c.target.Namespace && a.Pod == c.target.Pod && a.Container == c.target.Container
		if own {
			listed++
		}
		if own || all.slaveTargets[a.Slave()] == c.target {
			accessible = slices.DeleteFunc(accessible, func(gpu device.GPU) bool { return gpu.Is(a.DeviceID) })
		}
	}
	// Admin access through a claim is no allocation, so a container may have as many further GPUs as its claims have beyond those listed.
	further := c.claimedGPUs - listed
	// The kubelet does not list init containers, and misses some pods just after it starts.
	// A container that is not listed may also have as many GPUs as its spec requests.
	if listed == 0 {
		further += c.requestedGPUs
	}
	if len(accessible) <= further {
		return nil
	}
	return accessible
}
