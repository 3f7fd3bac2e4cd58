package api

// GPU identifies one of the node's GPUs.
type GPU struct {
	UUID string `json:"uuid"`
	// Index is the number that nvidia-smi shows on the host.
	Index int `json:"index"`
	// Minor is the N of /dev/nvidiaN. It often differs from Index.
	Minor int    `json:"minor"`
	Name  string `json:"name"`
	// BusID is the PCI address, as nvidia-smi shows it.
	BusID string `json:"busID,omitempty"`
}

// GPUState says who has a GPU.
type GPUState string

// The states of a GPU.
const (
	GPUFree GPUState = "free"
	// GPUAllocated was given by the kubelet to an ordinary pod.
	GPUAllocated GPUState = "allocated"
	// GPUAttached is hot-plugged.
	GPUAttached GPUState = "attached"
	// GPUUnavailable does not respond, or is not offered by the device plugin or the DRA driver.
	GPUUnavailable GPUState = "unavailable"
)

// GPUStatus is a GPU and who has it.
type GPUStatus struct {
	GPU
	State   GPUState `json:"state"`
	Holders []Holder `json:"holders,omitempty"`
	Usage
}

// Usage is a GPU's current load from all processes. A field is nil when the driver cannot say.
type Usage struct {
	Memory *Memory `json:"memory,omitempty"`
	// UtilizationPercent is the share of the driver's last sample period in which a kernel ran. A MIG device has none.
	UtilizationPercent *int `json:"utilizationPercent,omitempty"`
}

// Memory is a GPU's device memory.
type Memory struct {
	UsedBytes  uint64 `json:"usedBytes"`
	TotalBytes uint64 `json:"totalBytes"`
}

// Holder is a container that has a GPU.
type Holder struct {
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	// Container is empty if the pod's ResourceClaim has the GPU, but gives it to none of the containers.
	Container string `json:"container"`
	// Attachment is the attachment's ID, when the GPU is hot-plugged.
	Attachment string `json:"attachment,omitempty"`
}

// GPUsResult is the result of gpus.
type GPUsResult struct {
	GPUs []GPUStatus `json:"gpus"`
}
