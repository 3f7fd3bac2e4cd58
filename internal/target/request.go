package target

import "time"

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
