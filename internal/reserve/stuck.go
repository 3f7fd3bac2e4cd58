package reserve

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// startupAllowance is how long a slave pod may take to start. It needs 2 s with the default CPU limit, and 10 s with 10m.
const startupAllowance = 15 * time.Second

// StuckSlave is a slave pod that reserves GPUs, but whose container does not run.
// The kubelet runs no preStop hook for it, so an eviction frees its GPUs at once.
type StuckSlave struct {
	Name   string
	Target target.Target
	// NoSandbox says that the runtime has not set up the pod's sandbox and network.
	NoSandbox bool
	// Reason and Message are what the kubelet says about the container. They can be empty.
	Reason, Message string
}

// StuckSlaves returns this node's stuck slave pods, sorted by name. It works without [Pool.Run].
func (p *Pool) StuckSlaves(ctx context.Context) ([]StuckSlave, error) {
	allocations, err := p.Allocations(ctx)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, a := range allocations {
		if name := a.Slave(); name != "" {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	var found []StuckSlave
	for _, name := range slices.Compact(names) {
		pod, err := p.cluster.PodObject(ctx, kube.SlaveNamespace, name)
		if err != nil {
			return nil, err
		}
		if slave, ok := asStuck(pod, time.Now()); ok {
			found = append(found, slave)
		}
	}
	return found, nil
}

// asStuck reports whether a slave pod is stuck, and why. The pod is nil if it has been deleted.
func asStuck(pod *corev1.Pod, now time.Time) (StuckSlave, bool) {
	if pod == nil {
		return StuckSlave{}, false
	}
	slave := describe(pod, Slave{}, now)
	if slave.Placeholder || !slave.Admitted || slave.Ended != "" || !slave.Evicted.IsZero() || now.Sub(pod.Status.StartTime.Time) < startupAllowance {
		return StuckSlave{}, false
	}
	stuck := StuckSlave{Name: slave.Name, Target: slave.Target}
	stuck.NoSandbox = slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReadyToStartContainers && c.Status == corev1.ConditionFalse
	})
	for _, c := range pod.Status.ContainerStatuses {
		if c.Name != kube.SlaveContainer { // a webhook can add a sidecar
			continue
		}
		if c.State.Running != nil {
			return StuckSlave{}, false
		}
		// The reason why the last run ended is more useful than CrashLoopBackOff.
		for _, state := range []corev1.ContainerState{c.State, c.LastTerminationState} {
			if state.Terminated != nil {
				stuck.Reason, stuck.Message = state.Terminated.Reason, state.Terminated.Message
				return stuck, true
			}
		}
		if c.State.Waiting != nil {
			stuck.Reason, stuck.Message = c.State.Waiting.Reason, c.State.Waiting.Message
		}
	}
	return stuck, true
}
