package kubectlgpu

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
)

func object(source string, state api.AttachmentState) *gpuattachment.GPUAttachment {
	o := &gpuattachment.GPUAttachment{
		Spec:   gpuattachment.Spec{NodeName: "gpu-1", PodName: "notebook", PodUID: "uid", Container: "main", Source: source},
		Status: gpuattachment.Status{State: state, GPU: api.GPU{UUID: "GPU-a"}},
	}
	o.Namespace = "ml"
	return o
}

func TestDetachRemovesTheWholeRequestAndNamesWhatStays(t *testing.T) {
	w := newWorld(t, "gpus=2", "ttl=1h")
	w.has = []api.Attachment{gpuFrom(api.SourceSocket), gpuFrom(api.SourceAnnotation)}
	w.want(0, "detach notebook", "detached", "from an operator")
	w.wantAnnotations("")
}

func TestAHeldGPUStaysRequested(t *testing.T) {
	w := newWorld(t, "gpus=2", "ttl=1h", "request-id=first")
	w.has = []api.Attachment{gpuFrom(api.SourceAnnotation)}
	w.failWith(annotation.ReasonFailed, api.ErrBusy, "PID 7")
	w.want(5, "detach notebook", "nothing was detached", "PID 7")
	w.wantAnnotations("container=main gpus=1 request-id=first ttl=1h")
}

func TestDetachDoesNotAskAgainAfterSilence(t *testing.T) {
	w := newWorld(t, "gpus=1")
	w.silent = true
	w.want(8, "detach notebook --reply-timeout 10ms", "did not answer", "no longer asks")
	w.wantAnnotations("")
}

func TestDetachNeedsNoNodeWhenThereIsNothingToReturn(t *testing.T) {
	w := newWorld(t)
	w.silent, w.lists[gpuattachment.Resource] = true, nil
	w.want(0, "detach notebook -o json", `"attachments": []`)
	w.lists[gpuattachment.Resource] = []any{object(api.SourcePod, api.StateAttached)}
	w.want(7, "detach notebook", "on-demand GPU")

	w = newWorld(t, "gpus=1")
	w.silent, w.pod.Spec.NodeName = true, ""
	w.want(0, "detach notebook")
	w.wantAnnotations("")
}

func TestADryRunChecksThePermissionAndChangesNothing(t *testing.T) {
	w := newWorld(t, "gpus=1")
	w.want(6, "detach notebook --dry-run", "gpuhotplugctl setup")
	w.lists[gpuattachment.Resource] = []any{object(api.SourceAnnotation, api.StateAttached)}
	w.want(0, "detach notebook --dry-run=server", "GPU-a", "planned")
	w.forbidden = []string{"PATCH pods"}
	w.want(7, "detach notebook --dry-run")
	w.wantAnnotations("gpus=1")
}

func TestDetachFromOneContainerLeavesAnothersGPUs(t *testing.T) {
	w := newWorld(t, "gpus=1", "container=side")
	w.pod.Spec.Containers = append(w.pod.Spec.Containers, corev1.Container{Name: "side"})
	w.lists[gpuattachment.Resource] = []any{object(api.SourceAnnotation, api.StateAttached)}
	w.want(0, "detach notebook -c side", "No hot-plugged GPUs")
	w.wantAnnotations("container=side gpus=1")
}
