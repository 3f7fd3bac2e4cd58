// Package target has the types that describe a container that gets GPUs: its name, its pod, its terms and its Events.
package target

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// Target is one container of one pod. It stays the same when the container restarts,
// and differs for a new pod of the same name.
type Target struct {
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	// PodUID is the UID by which the kubelet knows the pod: for a static pod, not that of its mirror.
	PodUID    string `json:"podUID"`
	Container string `json:"container"`
}

func (t Target) String() string { return t.Namespace + "/" + t.Pod + "/" + t.Container }

// Complete reports whether every field is set.
func (t Target) Complete() bool {
	return t.Namespace != "" && t.Pod != "" && t.PodUID != "" && t.Container != ""
}

// WholePod returns t without its container.
func (t Target) WholePod() Target {
	t.Container = ""
	return t
}

// Sorted sorts targets in place, and returns them without duplicates.
func Sorted(targets []Target) []Target {
	slices.SortFunc(targets, func(a, b Target) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod), cmp.Compare(a.PodUID, b.PodUID), cmp.Compare(a.Container, b.Container))
	})
	return slices.Compact(targets)
}

// Pod is what the API server says of a target's pod.
type Pod struct {
	// UID is comparable with [Target.PodUID].
	UID string
	// ObjectUID is the UID in the API server. It differs from UID only for a static pod.
	ObjectUID string
	Node      string
	// Local says that Node is the daemon's node.
	Local bool
	// Containers leaves out init containers; Init has them.
	Containers, Init []string
	// Default is the container that the pod's annotation names, if any.
	Default     string
	Grace       time.Duration
	Terminating bool
	// Finished says that none of the containers will run again.
	Finished bool
	// Done has the containers that will not run again although the pod is still running.
	Done []string
	// Labels are those that the settings choose for chargeback.
	Labels api.Labels
	// Priority is what the pod's reservations get.
	Priority Priority
}

// Priority is the priority of a reservation. The zero value stands for our own PriorityClass.
type Priority struct {
	// FromTarget says that the other fields are those of the target's pod.
	FromTarget bool
	// Class is empty for a pod without a PriorityClass.
	Class    string
	Value    int32
	Preempts bool
}

// Main returns the container that a request means when it names none, or "" if the pod has no clear default.
func (p Pod) Main() string {
	switch {
	case len(p.Containers) == 1:
		return p.Containers[0]
	case slices.Contains(p.Containers, p.Default):
		return p.Default
	}
	return ""
}
