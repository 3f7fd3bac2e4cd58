package api

import "time"

// Status is the result of status.
type Status struct {
	Version string `json:"version"`
	// Node is empty until the daemon has a credential.
	Node string `json:"node"`
	// Ready says that every component is OK, so that requests can be served.
	Ready       bool        `json:"ready"`
	Attachments int         `json:"attachments"`
	Components  []Component `json:"components"`
	// Queue has the requests that wait for GPUs, in their order.
	Queue []Waiter `json:"queue"`
}

// Component is something that the daemon depends on.
type Component struct {
	Name string `json:"name"`
	OK   bool   `json:"ok"`
	// Detail says what was found, or what is wrong and what to do about it.
	Detail string `json:"detail"`
}

// Waiter is a request in the queue for GPUs.
type Waiter struct {
	// Place is the position among the requests for the same resource, counted from 1.
	Place     int    `json:"place"`
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	Container string `json:"container"`
	Resource  string `json:"resource"`
	Count     int    `json:"count"`
	// Source is [SourceSocket], [SourceAnnotation] or [SourcePod].
	Source string    `json:"source"`
	Since  time.Time `json:"since"`
	// Until is when the request times out. It is zero for an annotation request whose pod does not set gpuhotplug.io/wait.
	Until time.Time `json:"until,omitzero"`
	// Blocking says that later requests may not take the GPUs that this request needs.
	Blocking bool `json:"blocking"`
	// Reason says what the request is waiting for.
	Reason string `json:"reason"`
}
