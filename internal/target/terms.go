package target

import (
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// These bound every non-zero self-service duration, in the settings and in annotations.
const (
	ShortestTerm = time.Second
	LongestTerm  = 365 * 24 * time.Hour
)

// Terms say who asked for a GPU and when it expires. With the zero value it never expires.
// The ledger and slave pods store them as JSON.
type Terms struct {
	// Annotated says that the pod's annotation asked for the GPU.
	Annotated bool `json:"annotated,omitempty"`
	// FromPod says that a program in the container asked for the GPU, and Kept that it stays even while it is unused.
	FromPod bool `json:"fromPod,omitempty"`
	Kept    bool `json:"kept,omitempty"`

	TTL        api.Duration   `json:"ttl,omitempty"`
	Idle       api.Duration   `json:"idle,omitempty"`
	IdlePolicy api.IdlePolicy `json:"idlePolicy,omitempty"`
}

// AnnotationRequest is what a pod's annotations ask for.
type AnnotationRequest struct {
	// Target has no container when the pod's only or default one is meant.
	Target Target
	// Count is 0 for a pod without the annotation, and for a pod that was deleted.
	Count int
	// RequestID is the annotation whose change asks again, or renews.
	RequestID string
	Terms     Terms
	// Wait is how long the request may queue, or nil for ever. A request with a Wait is served only once, even if it fails.
	Wait *time.Duration
	// Resource may be empty on a node that offers only one.
	Resource string
	// NamespaceLimit is how many hot-plugged GPUs the namespace may have on the node.
	NamespaceLimit int
	// Patience is how long the request may hold up the requests behind it in the queue.
	Patience time.Duration
	// Current, if set, returns this request under the settings now in force. A request that waits takes its Terms, Resource,
	// NamespaceLimit and Patience from there, so that it follows a reload without leaving the queue. It must not block.
	Current func() AnnotationRequest
}

// PodRequest is what a program in a container asks for.
type PodRequest struct {
	Target Target
	// Count is how many hot-plugged GPUs the container should have in all.
	Count int
	Wait  time.Duration
	Terms Terms
	// PodLimit is how many hot-plugged GPUs the pod's containers may have together.
	PodLimit int
	// The remaining fields are as in [AnnotationRequest].
	Resource       string
	NamespaceLimit int
	Patience       time.Duration
}

// Source returns the way of asking that the API reports.
func (t Terms) Source() string {
	switch {
	case t.Annotated:
		return api.SourceAnnotation
	case t.FromPod:
		return api.SourcePod
	}
	return api.SourceSocket
}

// FromTenant reports whether the pod or its owner asked, and not an operator of the node.
func (t Terms) FromTenant() bool { return t.Annotated || t.FromPod }

// ForOperator returns the same limits for a GPU that an operator has taken over.
func (t Terms) ForOperator() Terms { return Terms{TTL: t.TTL, Idle: t.Idle, IdlePolicy: t.IdlePolicy} }
