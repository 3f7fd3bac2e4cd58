package api

import "time"

// Status is the answer to status.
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
