package kubectlgpu

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// attachment is a GPUAttachment object, with the fields that gpuhotplugctl prints.
type attachment struct {
	api.Attachment
	// Message says what the pod waits for, or why it is losing the GPU.
	Message string `json:"message,omitempty"`
}

// attachments returns those of a namespace, or of all for "", sorted by pod. The list is never nil.
func (c *cluster) attachments(ctx context.Context, namespace, labels string) ([]attachment, error) {
	found := []attachment{}
	err := each(ctx, c, collection{gpuattachment.Resource, namespace}, selector{labels: labels}, func(o *gpuattachment.GPUAttachment) {
		delete(o.Labels, kube.NodeKey)
		found = append(found, attachment{Message: o.Status.Message, Attachment: api.Attachment{
			ID: o.Status.ID, State: o.Status.State, Node: o.Spec.NodeName, Resource: o.Spec.Resource, Source: o.Spec.Source,
			Namespace: o.Namespace, Pod: o.Spec.PodName, PodUID: o.Spec.PodUID, Container: o.Spec.Container,
			GPU: o.Status.GPU, AttachedAt: o.Status.AttachedAt.Time, ExpiresAt: o.Status.ExpiresAt.Time, Labels: api.NewLabels(o.Labels),
		}})
	})
	slices.SortFunc(found, func(a, b attachment) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod), cmp.Compare(a.Container, b.Container),
			cmp.Compare(a.State, b.State), cmp.Compare(a.GPU.Index, b.GPU.Index))
	})
	return found, err
}

func (c *cluster) attachmentsOf(ctx context.Context, pod *corev1.Pod) ([]attachment, error) {
	all, err := c.attachments(ctx, pod.Namespace, "")
	return ofPod(all, pod), err
}

func ofPod(all []attachment, pod *corev1.Pod) []attachment {
	uid := kube.Describe(pod, "").UID
	return slices.DeleteFunc(all, func(a attachment) bool { return a.PodUID != uid || a.Pod != pod.Name })
}

// inContainer keeps all for an empty name.
func inContainer(all []attachment, name string) []attachment {
	return slices.DeleteFunc(all, func(a attachment) bool { return name != "" && a.Container != name })
}

func withoutMessages(list []attachment) (plain []api.Attachment) {
	for _, a := range list {
		plain = append(plain, a.Attachment)
	}
	return plain
}

func (a *app) printResult(result api.Result) {
	var changed []attachment
	for _, plain := range result.Attachments {
		changed = append(changed, attachment{Attachment: plain})
	}
	result.Attachments = append([]api.Attachment{}, result.Attachments...)
	a.Print(result, a.attachmentRows(changed, false))
	a.PrintWarnings(result.Warnings)
}

func (a *app) attachmentRows(list []attachment, withNamespace bool) render.Table {
	if len(list) == 0 {
		return nil
	}
	wide := a.Output == console.Wide
	rows := render.Table{{"NAMESPACE", "POD", "CONTAINER", "NODE", "GPU", "STATE", "SOURCE", "TIME LEFT"}}
	if wide {
		rows[0] = append(rows[0], "INDEX", "DEVICE", "MODEL", "RESOURCE", "ID", "AGE")
	}
	rows[0] = append(rows[0], "MESSAGE")
	for _, o := range list {
		var namespace, left, index, age string
		if withNamespace {
			namespace = o.Namespace
		}
		if o.State != api.StateDetached {
			left = render.TimeLeft(o.ExpiresAt)
		}
		if o.GPU.UUID != "" {
			index = strconv.Itoa(o.GPU.Index)
		}
		if !o.AttachedAt.IsZero() {
			age = render.ShortDuration(time.Since(o.AttachedAt))
		}
		row := []string{namespace, o.Pod, o.Container, o.Node, o.GPU.UUID, string(o.State), o.Source, left}
		if wide {
			row = append(row, index, render.DevicePath(o.GPU), o.GPU.Name, o.Resource, o.ID, age)
		}
		rows = append(rows, append(row, o.Message))
	}
	return rows.WithoutEmpty("NAMESPACE", "TIME LEFT", "MESSAGE")
}
