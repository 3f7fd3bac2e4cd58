package annotation

import "github.com/gpuhotplug/gpuhotplug/api"

// These are the reasons of the Events about a request.
const (
	ReasonRefused   = "GPURequestRefused"
	ReasonWaiting   = "GPURequestWaiting"
	ReasonFailed    = "GPURequestFailed"
	ReasonUnchanged = "GPURequestUnchanged"
	ReasonWarning   = "GPURequestWarning"
	// ReasonServed and ReasonStatus are recorded only for a [ReplyID]. ReasonStatus says that the ID came without a request that changes anything.
	ReasonServed = "GPURequestServed"
	ReasonStatus = "GPUStatus"
)

// Reply is what the node knew when it recorded an Event for a [ReplyID].
type Reply struct {
	// Attachments are all of the pod's hot-plugged GPUs.
	Attachments []api.Attachment `json:"attachments"`
	// Pending says that the node is still serving a request.
	Pending bool `json:"pending,omitempty"`
	// Result is what a request that was served has changed.
	Result api.Result `json:"result,omitzero"`
}

// Count returns how many GPUs of a container count toward [GPUs].
func (r Reply) Count(container string) (n int) {
	for _, a := range r.Attachments {
		if a.Container == container && !IsLeaving(a.State) {
			n++
		}
	}
	return n
}

// IsLeaving reports whether a GPU in this state has been taken back.
func IsLeaving(state api.AttachmentState) bool {
	return state == api.StateRevoking || state == api.StateReleasing || state == api.StateDetached
}
