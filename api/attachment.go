package api

import "time"

// Attachment is one GPU in one container.
type Attachment struct {
	ID       string          `json:"id"`
	State    AttachmentState `json:"state"`
	Node     string          `json:"node"`
	Resource string          `json:"resource"`
	// Source says how the GPU was requested: [SourceSocket], [SourceAnnotation] or [SourcePod].
	Source    string `json:"source"`
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	PodUID    string `json:"podUID"`
	Container string `json:"container"`
	// Gang is the same for attachments that were reserved together and are detached together.
	Gang string `json:"gang,omitempty"`
	// GPU is zero while the state is [StateReserving].
	GPU GPU `json:"gpu,omitzero"`
	// SlavePod is the pod, in the namespace "gpuhotplug", that reserves the GPU with the scheduler.
	SlavePod   string    `json:"slavePod"`
	AttachedAt time.Time `json:"attachedAt,omitzero"`
	// Reason says why an attachment is ending, such as "detached" or "pod-ended".
	Reason string `json:"reason,omitempty"`
	// ExpiresAt is when its lease ends, if it has one.
	ExpiresAt time.Time `json:"expiresAt,omitzero"`
	// Idle and IdlePolicy are set if the GPU is taken back when it is idle.
	Idle       Duration   `json:"idle,omitempty"`
	IdlePolicy IdlePolicy `json:"idlePolicy,omitempty"`
	// Kept says that the container has run `gpu attach`. Any other GPU with [SourcePod] is returned once it is unused.
	Kept bool `json:"kept,omitempty"`
	// Labels are those of the pod's labels that the daemon's settings choose, as they were when the GPU was requested.
	Labels Labels `json:"labels,omitzero"`
}

// The ways to request a GPU.
const (
	// SourceSocket is a caller of the socket.
	SourceSocket = "socket"
	// SourceAnnotation is the pod's owner, through self-service.
	SourceAnnotation = "annotation"
	// SourcePod is a program in the container, through its first CUDA call or the command gpu.
	SourcePod = "pod"
)

// AttachmentState is [StateAttached], or says what the attachment waits for.
type AttachmentState string

// The states of an attachment.
const (
	// StateAttached means that the container can open the GPU.
	StateAttached AttachmentState = "attached"
	// StateReserving waits for the kubelet to allocate a GPU to the slave pod, or for a move to take the GPU from its previous container.
	StateReserving AttachmentState = "reserving"
	// StateGranting has its GPU reserved, and waits for the container to be given access.
	StateGranting AttachmentState = "granting"
	// StateWaitingForContainer keeps its GPU reserved while the container restarts.
	StateWaitingForContainer AttachmentState = "waiting-for-container"
	// StateWaitingForGPU lost its slave pod. Access is revoked until the same GPU is reserved again.
	StateWaitingForGPU AttachmentState = "waiting-for-gpu"
	// StateRevoking is ending, and waits for the processes that hold the GPU to end, or for a move to complete.
	StateRevoking AttachmentState = "revoking"
	// StateReleasing has left the container, and waits for its slave pod to be deleted.
	StateReleasing AttachmentState = "releasing"
	// StatePlanned appears only in the result of a dry run. A planned attach has no ID, and a GPU only if the request named one.
	// A planned detach has both.
	StatePlanned AttachmentState = "planned"
	// StateDetached means that the attachment has ended. It appears only in results and events.
	StateDetached AttachmentState = "detached"
)

// Result is the result of a request that changes something.
type Result struct {
	// Attachments are the ones that the request added or removed.
	Attachments []Attachment `json:"attachments"`
	Warnings    []Warning    `json:"warnings,omitempty"`
}

// ListResult is the result of list.
type ListResult struct {
	Attachments []Attachment `json:"attachments"`
}
