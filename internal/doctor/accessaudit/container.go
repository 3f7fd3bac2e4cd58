package accessaudit

import (
	"context"
	"errors"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Every GPU has this major number and a minor number below gpuMinors, so a scan does not have to wake the driver.
const gpuMajor, gpuMinors = 195, 64

// containerInfo is what the auditor caches about one running container.
type containerInfo struct {
	target target.Target
	// ref is zero for a container that does not run on the node's kernel.
	ref        container.Ref
	privileged bool
	// minors are the minor numbers of the GPUs that the container could open when it was last scanned.
	minors []int

	// podTried is true once the API server has been asked for the pod, and podFetched once it has returned the pod.
	podTried, podFetched bool
	// agent comes from the pod, requestedGPUs from the container's limits, and claimedGPUs from its ResourceClaims.
	agent                      bool
	requestedGPUs, claimedGPUs int
}

// couldOpen reports whether the container could open the GPU when it was last scanned.
func (c containerInfo) couldOpen(gpu device.GPU) bool {
	return len(gpu.Files) > 0 && slices.Contains(c.minors, gpu.Minor)
}

func (c containerInfo) needsPod(opts scanOptions) bool {
	return opts.fetchPods && len(c.minors) > 0 && !c.podFetched && (!c.podTried || opts.retryPods)
}

// inspect returns c with the container's current device filter. For a new container c is zero, and the result
// is zero too if the container cannot be located, so that the next scan tries again.
func (a *Auditor) inspect(ctx context.Context, id string, t target.Target, c containerInfo) (containerInfo, error) {
	if !c.target.Complete() {
		current, running, err := a.parts.Runtime.Running(ctx, t)
		if errors.Is(err, api.ErrUnsupported) {
			return containerInfo{target: t}, nil
		} else if !running || current.ID != id {
			return c, err
		}
		ref, err := a.parts.Host.Locate(current.ID, current.PID)
		if errors.Is(err, api.ErrUnavailable) { // The container has just exited.
			return c, nil
		} else if err != nil {
			return c, err
		}
		c = containerInfo{target: t, ref: ref, privileged: current.Privileged}
	}
	if c.ref.ID == "" {
		return c, nil
	}
	devices := make([]device.File, gpuMinors)
	for minor := range devices {
		devices[minor].Number = device.Number{Major: gpuMajor, Minor: uint32(minor)}
	}
	allowed, err := a.parts.Host.Allowed(c.ref, devices)
	c.minors = nil
	for minor, ok := range allowed {
		if ok {
			c.minors = append(c.minors, minor)
		}
	}
	return c, err
}

// withPod returns c with the details from its pod. If the pod cannot be fetched, the container is audited
// as an ordinary workload that requests no GPU.
func (a *Auditor) withPod(ctx context.Context, c containerInfo) containerInfo {
	c.podTried = true
	pod, _ := a.parts.Cluster.PodObject(ctx, c.target.Namespace, c.target.Pod)
	if pod == nil {
		return c
	}
	c.podFetched, c.agent = true, isAgent(pod)
	for _, spec := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if spec.Name == c.target.Container {
			claimed, err := a.parts.Pool.CountClaimed(ctx, pod, spec)
			c.podFetched, c.requestedGPUs, c.claimedGPUs = err == nil, requestedGPUs(spec), claimed
		}
	}
	return c
}

// isAgent reports whether the pod belongs to a DaemonSet or is a static pod, whose mirror pod is controlled by the Node.
func isAgent(pod *corev1.Pod) bool {
	owner := metav1.GetControllerOf(pod)
	return owner != nil && (owner.Kind == "DaemonSet" || owner.Kind == "Node")
}

func requestedGPUs(c corev1.Container) (n int) {
	for resource, amount := range c.Resources.Limits {
		if strings.HasPrefix(string(resource), "nvidia.com/") {
			n += int(amount.Value())
		}
	}
	return n
}
