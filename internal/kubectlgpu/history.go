package kubectlgpu

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// history returns what the newest Event that matters says. unserved says that the pod asks for more GPUs than it has.
func (f facts) history(asked annotation.Request, unserved bool) []finding {
	events := slices.DeleteFunc(slices.Clone(f.events), func(e corev1.Event) bool {
		path := e.InvolvedObject.FieldPath
		return f.container != "" && path != "" && path != "spec.containers{"+f.container+"}"
	})
	again := f.attachAdvice()
	for i, e := range slices.Backward(events) {
		info := target.RequestInfoFrom(e.Annotations)
		current := unserved && (info.ID == asked.ID || len(e.Annotations) == 0) // an older daemon sets no annotations
		switch e.Reason {
		case annotation.ReasonWaiting:
			if current {
				return found("waiting", "keep waiting, or withdraw the request with `"+command("detach", f.pod)+"`", "The pod's request is waiting: %s", e.Message)
			}
		case annotation.ReasonRefused, annotation.ReasonFailed, "GPUAttachFailed":
			switch {
			case current && e.Reason == annotation.ReasonRefused:
				return found("refused", "remove the cause, and "+again, "The node refuses the pod's request: %s", e.Message)
			case current && e.Reason == annotation.ReasonFailed && !info.Final:
				return found("failed", "remove the cause, or withdraw the request with `"+command("detach", f.pod)+"`", "The pod's request fails: %s", e.Message)
			case !unserved && len(f.attachments) > 0: // the pod has all that it asks for
				return nil
			case current || !unserved:
				return found("failed", "remove the cause, and "+again+", with --wait if too few GPUs were free", "The pod's last request was not served: %s", e.Message)
			}
		case "GPUAttached", "GPURestored", "GPULeaseRenewed":
			if f.hasObjects {
				return nil
			}
			return found("attached", "if a program sees no GPU, restart it", "The pod's Events say that it has a GPU: %s", e.Message)
		case "GPUDetached", "GPULeaseEnded", "GPUReclaimed", "GPUTaken":
			if !unserved && len(f.attachments) > 0 {
				return nil
			}
			return f.loss(events[:i+1], again)
		}
	}
	return nil
}

// loss explains the last of the Events, which says that a GPU has gone. An Event before it may have the cause.
func (f facts) loss(events []corev1.Event, again string) []finding {
	for _, e := range slices.Backward(events) {
		if e.Reason == "GPUAttached" {
			break
		}
		switch e.Reason {
		case "GPULeaseEnded":
			return found("lease-ended", again+" with a longer --ttl, and use `kubectl gpu renew` before it ends", "The pod's lease has ended: %s", e.Message)
		case "GPUReclaimed":
			if len(f.devices) > 0 { // the scheduler does not preempt for DRA devices
				return found("reclaimed", again+" with --wait", "The pod's GPU was reclaimed, by a drain or another eviction: %s", e.Message)
			}
			return found("reclaimed", again+" with --wait", "The pod's GPU was reclaimed, by a drain or for a pod of higher priority: %s", e.Message)
		case "GPUTaken":
			return found("reclaimed", again+" with --wait", "The pod's GPU went to another pod: %s", e.Message)
		}
	}
	return found("detached", again+" if you need another", "The pod has lost a GPU: %s", events[len(events)-1].Message)
}
