package api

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
