package api

import (
	"context"
	"crypto/rand"
	"time"
)

// ScaleRequest attaches or detaches until a container has a number of hot-plugged GPUs.
// Fields without a comment are those of [AttachRequest] for going up, and of [DetachRequest] for going down.
type ScaleRequest struct {
	Namespace string `json:"namespace,omitempty"`
	Pod       string `json:"pod"`
	Container string `json:"container,omitempty"`
	PodUID    string `json:"podUID,omitempty"`
	// Count must be set. It may be 0.
	Count *int `json:"count"`
	// Resource, when set, also leaves GPUs of other resources out of the count.
	Resource   string     `json:"resource,omitempty"`
	DryRun     bool       `json:"dryRun,omitempty"`
	Gang       bool       `json:"gang,omitempty"`
	Wait       Duration   `json:"wait,omitempty"`
	TTL        *Duration  `json:"ttl,omitempty"`
	Idle       *Duration  `json:"idle,omitempty"`
	IdlePolicy IdlePolicy `json:"idlePolicy,omitempty"`
	Force      bool       `json:"force,omitempty"`
	Grace      *Duration  `json:"grace,omitempty"`
	RequestID  string     `json:"requestID,omitempty"`
}

// MoveRequest hands hot-plugged GPUs to another container, without returning them to the scheduler.
// Fields without a comment are those of [DetachRequest].
type MoveRequest struct {
	// From is all of the pod's containers, unless it names one.
	From ContainerRef `json:"from"`
	// To needs no container when the pod has one, or names a default.
	To        ContainerRef `json:"to"`
	GPUs      []string     `json:"gpus,omitzero"`
	Force     bool         `json:"force,omitempty"`
	Grace     *Duration    `json:"grace,omitempty"`
	RequestID string       `json:"requestID,omitempty"`
}

// ContainerRef names a pod of this node, or one of its containers.
type ContainerRef struct {
	// Namespace is "default" when empty.
	Namespace string `json:"namespace,omitempty"`
	Pod       string `json:"pod"`
	Container string `json:"container,omitempty"`
	// PodUID, when set, keeps a late call from reaching a new pod of the same name.
	PodUID string `json:"podUID,omitempty"`
}

// RenewRequest sets when a pod's leases end. Fields without a comment are those of [DetachRequest].
type RenewRequest struct {
	Namespace string `json:"namespace,omitempty"`
	Pod       string `json:"pod"`
	Container string `json:"container,omitempty"`
	PodUID    string `json:"podUID,omitempty"`
	// TTL counts from now. GPUs without a lease do not get one.
	TTL       Duration `json:"ttl"`
	RequestID string   `json:"requestID,omitempty"`
}

// Waiter is a request in the queue for GPUs.
type Waiter struct {
	// Place counts from 1, among the requests for one resource.
	Place     int    `json:"place"`
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	Container string `json:"container"`
	Resource  string `json:"resource"`
	Count     int    `json:"count"`
	// Source is [SourceSocket] or [SourceAnnotation].
	Source string    `json:"source"`
	Since  time.Time `json:"since"`
	// Until is when it gives up. It is zero for an annotation, which never does.
	Until time.Time `json:"until,omitzero"`
	// Blocking says that later requests may not take the GPUs that it needs.
	Blocking bool `json:"blocking"`
	// Reason says what it waits for.
	Reason string `json:"reason"`
}

// Scale attaches or detaches until the count is met, and returns the attachments that it added or removed.
func (c *Client) Scale(ctx context.Context, req ScaleRequest) (Result, error) {
	if req.RequestID == "" {
		req.RequestID = rand.Text()
	}
	return call[Result](ctx, c, MethodScale, req, req.RequestID)
}

// Move hands GPUs over, and returns the new attachments.
func (c *Client) Move(ctx context.Context, req MoveRequest) (Result, error) {
	if req.RequestID == "" {
		req.RequestID = rand.Text()
	}
	return call[Result](ctx, c, MethodMove, req, req.RequestID)
}

// Renew sets when a pod's leases end, and returns the attachments that have one.
func (c *Client) Renew(ctx context.Context, req RenewRequest) (Result, error) {
	if req.RequestID == "" {
		req.RequestID = rand.Text()
	}
	return call[Result](ctx, c, MethodRenew, req, req.RequestID)
}
