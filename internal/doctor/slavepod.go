package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// This file checks that the API server, the scheduler and the kubelet would accept a new slave pod,
// and that the existing slave pods are running.

func nodeState(node *corev1.Node) (found findings) {
	name := node.Name
	if node.Spec.Unschedulable {
		found = fail("node "+name+" is cordoned", "run `kubectl uncordon "+name+"` when its maintenance is over")
	}
	for _, c := range node.Status.Conditions {
		// The kubelet rejects a Guaranteed pod under disk or PID pressure, but not under memory pressure.
		pressure := (c.Type == corev1.NodeDiskPressure || c.Type == corev1.NodePIDPressure) && c.Status == corev1.ConditionTrue
		if pressure || c.Type == corev1.NodeReady && c.Status != corev1.ConditionTrue {
			found = append(found, warn(fmt.Sprintf("%s is %s (%s), so the kubelet may not admit a slave pod", c.Type, c.Status, c.Message),
				"see `kubectl describe node "+name+"`")...)
		}
	}
	return found.or(ok("%s is ready", name))
}

func (c checker) dryRunSlavePod(ctx context.Context, offered []reserve.Device, noPods bool) findings {
	spec := reserve.Spec{Target: target.Target{Namespace: corev1.NamespaceDefault, Pod: "doctor", PodUID: "none", Container: "none"}}
	if len(offered) > 0 {
		spec.Resource = offered[0].Resource
	}
	err := c.parts.Pool.DryRun(ctx, spec, 1)
	// Some runtimes report their sandbox image only while a pod is running. During a real attach, the target pod is.
	if errors.Is(err, api.ErrUnsupported) && noPods {
		err = c.parts.Pool.WithImage("pause").DryRun(ctx, spec, 1)
	}
	if err != nil {
		return fail(explain(err))
	}
	return ok("the API server accepts a slave pod in namespace %s, as a dry run", kube.SlaveNamespace)
}

func (c checker) stuckSlavePods(ctx context.Context) (found findings) {
	stuck, err := c.parts.Pool.StuckSlaves(ctx)
	if err != nil {
		return warn(explain(err))
	}
	for _, slave := range stuck {
		cause, remedy := whyStuck(slave)
		found = append(found, warn(
			fmt.Sprintf("slave pod %s, which reserves a GPU for %v, does not run (%s). It has no preStop protection, "+
				"so evicting it would free the GPU before that container has lost it", slave.Name, slave.Target, cause),
			fmt.Sprintf("%s; see `kubectl describe pod -n %s %s`", remedy, kube.SlaveNamespace, slave.Name))...)
	}
	return found
}

// whyStuck uses only the pod's status. The runtime's own error for a sandbox appears only in Events, which the daemon may not read.
func whyStuck(slave reserve.StuckSlave) (cause, remedy string) {
	cause = cmp.Or(slave.Reason, "the kubelet gives no reason")
	if slave.Message != "" {
		cause += fmt.Sprintf(": %.300q", slave.Message)
	}
	switch {
	case slave.NoSandbox:
		return "the runtime has not set up its sandbox and network", "check that the node has a free pod IP and that its network plugin works"
	case strings.Contains(slave.Reason, "Image"):
		return cause, "correct image under [slave_pod], then detach and attach again"
	case slave.Reason == "OOMKilled":
		return cause, "raise memory under [slave_pod], then detach and attach again"
	}
	return cause, "fix what keeps its container from starting"
}

// room checks that the node has enough CPU, memory and pod slots left for a slave pod.
func (c checker) room(ctx context.Context) findings {
	left, err := c.parts.Pool.Room(ctx)
	if err != nil {
		return fail(explain(err))
	}
	return ok("%s", left)
}
