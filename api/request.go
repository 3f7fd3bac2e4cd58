package api

// The methods of the socket.
const (
	MethodAttach = "attach"
	MethodDetach = "detach"
	MethodScale  = "scale"
	MethodMove   = "move"
	MethodRenew  = "renew"
	MethodList   = "list"
	MethodGPUs   = "gpus"
	MethodStatus = "status"
)

// AttachRequest asks for more GPUs in a running container. It gets all of them or none.
type AttachRequest struct {
	// Namespace is "default" when empty.
	Namespace string `json:"namespace,omitempty"`
	Pod       string `json:"pod"`
	// Container may be empty when the pod has one container or names a default.
	Container string `json:"container,omitempty"`
	// PodUID, when set, keeps a late call from reaching a new pod of the same name.
	PodUID string `json:"podUID,omitempty"`
	// Count is 1 when it and GPUs are nil.
	Count *int `json:"count,omitempty"`
	// GPUs asks for these whole GPUs, instead of Count: each a UUID, a unique UUID prefix, an index or a PCI bus ID.
	// An empty list is invalid.
	GPUs []string `json:"gpus,omitzero"`
	// Resource is one of the GPU resources that the node advertises. It may be empty when there is only one.
	Resource string `json:"resource,omitempty"`
	// DeviceClass is the class to claim the GPUs from, on a node with DRA. Empty means the daemon's default.
	DeviceClass string `json:"deviceClass,omitempty"`
	// DryRun runs the checks and changes nothing. The result's attachments are [StatePlanned].
	DryRun bool `json:"dryRun,omitempty"`
	// Gang reserves the GPUs together, which lets the device plugin pick well-connected ones.
	// A gang is detached as a whole.
	Gang bool `json:"gang,omitempty"`
	// Wait is how long to queue for the GPUs, if too few are free.
	Wait Duration `json:"wait,omitempty"`
	// TTL is the length of a lease, which ends in a forced detach. Nil means no lease.
	TTL *Duration `json:"ttl,omitempty"`
	// Idle takes a GPU back once it has been idle for this long. Nil means never.
	Idle *Duration `json:"idle,omitempty"`
	// IdlePolicy says what counts as idle. It is [IdleUnheld] when empty.
	IdlePolicy IdlePolicy `json:"idlePolicy,omitempty"`
	// RequestID makes the request safe to repeat. [Client] generates an ID when it is empty.
	RequestID string `json:"requestID,omitempty"`
}

// IdlePolicy says when a GPU is idle.
type IdlePolicy string

// The idle policies.
const (
	// IdleUnheld takes back a GPU that no process holds. It never kills a process.
	IdleUnheld IdlePolicy = "unheld"
	// IdleCompute takes back a GPU on which nothing computes. It warns, and then kills the processes that hold the GPU.
	// If a holder is the container's main process or has no CUDA context, nothing is killed and the GPU stays attached.
	// The Event GPUIdleButHeld then says why.
	IdleCompute IdlePolicy = "compute"
)

// DetachRequest takes hot-plugged GPUs back. Set exactly one of Pod, IDs and All.
type DetachRequest struct {
	// Namespace is "default" when empty.
	Namespace string `json:"namespace,omitempty"`
	Pod       string `json:"pod,omitempty"`
	// Container narrows the request to one of the pod's containers.
	Container string `json:"container,omitempty"`
	// PodUID, when set, keeps a late call from reaching a new pod of the same name.
	PodUID string `json:"podUID,omitempty"`
	// GPUs narrows the request to these: each a UUID, a unique UUID prefix, an index or a PCI bus ID.
	// Nil means all of the pod's hot-plugged GPUs; an empty list is invalid.
	GPUs []string `json:"gpus,omitzero"`
	// IDs names attachments. An empty list is invalid.
	IDs []string `json:"ids,omitzero"`
	// All detaches every hot-plugged GPU on the node.
	All bool `json:"all,omitempty"`
	// DryRun runs the checks and detaches nothing. The result's attachments are [StatePlanned].
	DryRun bool `json:"dryRun,omitempty"`
	// Force kills the container's processes that hold the GPUs.
	Force bool `json:"force,omitempty"`
	// Grace is the time between SIGTERM and SIGKILL under Force. It is 10s when nil.
	Grace *Duration `json:"grace,omitempty"`
	// RequestID makes the request safe to repeat. [Client] generates an ID when it is empty.
	RequestID string `json:"requestID,omitempty"`
}

// ScaleRequest attaches or detaches until a container has a number of hot-plugged GPUs.
// Fields without a comment mean the same as in [AttachRequest] when scaling up, and as in [DetachRequest] when scaling down.
type ScaleRequest struct {
	Namespace string `json:"namespace,omitempty"`
	Pod       string `json:"pod"`
	Container string `json:"container,omitempty"`
	PodUID    string `json:"podUID,omitempty"`
	// Count must be set. It may be 0.
	Count *int `json:"count"`
	// Resource, when set, also leaves GPUs of other resources out of the count.
	Resource    string     `json:"resource,omitempty"`
	DeviceClass string     `json:"deviceClass,omitempty"`
	DryRun      bool       `json:"dryRun,omitempty"`
	Gang        bool       `json:"gang,omitempty"`
	Wait        Duration   `json:"wait,omitempty"`
	TTL         *Duration  `json:"ttl,omitempty"`
	Idle        *Duration  `json:"idle,omitempty"`
	IdlePolicy  IdlePolicy `json:"idlePolicy,omitempty"`
	Force       bool       `json:"force,omitempty"`
	Grace       *Duration  `json:"grace,omitempty"`
	RequestID   string     `json:"requestID,omitempty"`
}

// MoveRequest moves hot-plugged GPUs to another container, without returning them to the scheduler.
// Fields without a comment mean the same as in [DetachRequest].
type MoveRequest struct {
	// From covers all of the pod's containers, unless it names a container.
	From ContainerRef `json:"from"`
	// To needs no container when the pod has only one container or names a default.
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

// RenewRequest sets when a pod's leases end. Fields without a comment mean the same as in [DetachRequest].
type RenewRequest struct {
	Namespace string `json:"namespace,omitempty"`
	Pod       string `json:"pod"`
	Container string `json:"container,omitempty"`
	PodUID    string `json:"podUID,omitempty"`
	// TTL counts from now. GPUs without a lease do not get a lease.
	TTL       Duration `json:"ttl"`
	RequestID string   `json:"requestID,omitempty"`
}

// ListRequest filters attachments. An empty field matches everything.
type ListRequest struct {
	Namespace string `json:"namespace,omitempty"`
	Pod       string `json:"pod,omitempty"`
}
