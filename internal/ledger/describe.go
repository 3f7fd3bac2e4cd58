package ledger

import (
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// Describe returns the attachment as the API shows it.
func (a Attachment) Describe(now Uptime) api.Attachment {
	state := api.AttachmentState(a.Phase) // each phase has a state of the same name
	switch {
	case a.IsMoveSource(): // the state releasing promises that the GPU will not come back
		state = api.StateRevoking
	case a.Phase != Attached:
	case !a.IsReserved():
		state = api.StateWaitingForGPU
	case a.Mislabelled:
		state = api.StateGranting
	case a.Waiting != "":
		state = a.Waiting
	}
	return api.Attachment{
		ID: a.ID, State: state, Node: a.Node, Resource: a.Resource, Source: a.Terms.Source(),
		Namespace: a.Target.Namespace, Pod: a.Target.Pod, PodUID: a.Target.PodUID, Container: a.Target.Container,
		Gang: a.Gang, GPU: a.GPU.GPU, SlavePod: a.SlavePod, AttachedAt: a.AttachedAt,
		ExpiresAt: a.Lease.wallTime(now), Idle: a.Terms.Idle, IdlePolicy: a.Terms.IdlePolicy, Kept: a.Terms.Kept, Reason: string(a.Revocation.Reason),
		Labels: a.Labels,
	}
}

// wallTime returns when the lease ends. That stays the same from one call to the next, unless the wall clock has been stepped.
func (l Lease) wallTime(now Uptime) time.Time {
	if actual := WallTime(l.Ends, now); l.Ends != 0 && actual.Sub(l.ExpiresAt).Abs() > 2*time.Second {
		return actual
	}
	return l.ExpiresAt
}
