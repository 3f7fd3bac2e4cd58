package quota

import (
	"slices"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
)

// The functions in this file say which objects should exist, and which of the existing ones stands for which GPU. They do no I/O.

// gpu is a GPU that needs an object.
type gpu struct {
	spec   gpuattachment.Spec
	status gpuattachment.Status
	labels api.Labels
	// request is set until the GPU is reserved. From then on it is an attachment's, whatever becomes of the request.
	request *Request
	// object is nil if the GPU has none.
	object *gpuattachment.GPUAttachment
}

// wanted returns a namespace's GPUs: first those that are reserved, and then those of the requests in order.
func wanted(namespace string, all ledger.Attachments, requests []Request, now ledger.Uptime) (gpus []gpu) {
	all = all.Where(func(a ledger.Attachment) bool { return a.Target.Namespace == namespace })
	// The destination of a move within the namespace takes its source's object when the move is complete.
	all = all.Except(func(a ledger.Attachment) bool {
		return all.Any(func(source ledger.Attachment) bool { return source.ID == a.From && source.OwnsGPU() })
	})
	for _, a := range all.Where(func(a ledger.Attachment) bool {
		return a.OwnsGPU() || a.Phase == ledger.Reserving && a.IsMoveDestination()
	}) {
		gpus = append(gpus, gpuOf(a, now))
	}
	for _, req := range requests {
		if req.Target.Namespace != namespace {
			continue
		}
		admitted := all.In(ledger.Reserving, ledger.Granting, ledger.Attached).Where(func(a ledger.Attachment) bool { return a.Request == req.ID })
		for _, a := range admitted.In(ledger.Reserving).Except(ledger.Attachment.IsMoveDestination) {
			g := gpuOf(a, now)
			g.request = &req
			gpus = append(gpus, g)
		}
		for range req.Count - len(admitted) {
			t := req.Target
			gpus = append(gpus, gpu{
				spec:   gpuattachment.Spec{NodeName: req.Pod.Node, PodName: t.Pod, PodUID: t.PodUID, Container: t.Container, Resource: req.Resource, Source: req.Source},
				status: gpuattachment.Status{State: gpuattachment.StateWaiting, Message: req.Message}, labels: req.Pod.Labels, request: &req,
			})
		}
	}
	return gpus
}

func gpuOf(attachment ledger.Attachment, now ledger.Uptime) gpu {
	a := attachment.Describe(now)
	return gpu{
		spec: gpuattachment.Spec{NodeName: a.Node, PodName: a.Pod, PodUID: a.PodUID, Container: a.Container, Resource: a.Resource, Source: a.Source},
		status: gpuattachment.Status{
			State: a.State, ID: a.ID, GPU: a.GPU, Message: attachment.Revocation.Reason.Explain(),
			AttachedAt: metav1.NewTime(a.AttachedAt).Rfc3339Copy(), ExpiresAt: metav1.NewTime(a.ExpiresAt).Rfc3339Copy(),
		},
		labels: a.Labels,
	}
}

// match gives each GPU an object, as far as they go, and returns the objects that are left over.
// It prefers the object that needs the smallest change.
func match(gpus []gpu, objects []*gpuattachment.GPUAttachment) (_ []gpu, surplus []*gpuattachment.GPUAttachment) {
	gpus, surplus = slices.Clone(gpus), slices.Clone(objects)
	for _, fits := range []func(gpu, *gpuattachment.GPUAttachment) bool{
		func(g gpu, o *gpuattachment.GPUAttachment) bool {
			return g.status.ID != "" && o.Status.ID == g.status.ID
		},
		func(g gpu, o *gpuattachment.GPUAttachment) bool { return o.Spec == g.spec },
		func(_ gpu, o *gpuattachment.GPUAttachment) bool { return o.DeletionTimestamp == nil },
	} {
		for i, g := range gpus {
			if j := slices.IndexFunc(surplus, func(o *gpuattachment.GPUAttachment) bool { return fits(g, o) }); g.object == nil && j >= 0 {
				gpus[i].object = surplus[j]
				surplus = slices.Delete(surplus, j, j+1)
			}
		}
	}
	return gpus, surplus
}

// attachmentsWithoutObjects returns the GPUs that are reserved already, and have no object.
func attachmentsWithoutObjects(gpus []gpu) []gpu {
	return slices.DeleteFunc(slices.Clone(gpus), func(g gpu) bool { return g.object != nil || g.request != nil })
}

// isOwned reports whether the GPU's object exists, and will stay for as long as the GPU's pod does.
func (g gpu) isOwned() bool {
	return g.object != nil && g.object.Spec.PodUID == g.spec.PodUID && len(g.object.OwnerReferences) > 0
}

// isCurrent reports whether the GPU's object needs no write. Labels that a webhook or a user has added may stay.
func (g gpu) isCurrent() bool {
	if !g.isOwned() || g.object.Spec != g.spec {
		return false
	}
	for key, value := range objectLabels(g) {
		if got, set := g.object.Labels[key]; !set || got != value {
			return false
		}
	}
	return equality.Semantic.DeepEqual(g.object.Status, g.status)
}
