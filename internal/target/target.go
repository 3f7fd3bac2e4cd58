// Package target names the container that a GPU is given to.
package target

import (
	"slices"
	"time"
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

// Pod is what the API server says of a target's pod.
type Pod struct {
	// UID is comparable with [Target.PodUID].
	UID  string
	Node string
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
	// Done has the containers that will not run again, though the pod goes on.
	Done []string
}

// Event is something that the owner of a target should hear of.
type Event struct {
	Target  Target
	Warning bool
	// Reason is a word in UpperCamelCase, as Kubernetes Events have.
	Reason  string
	Message string
}

// Main returns the container that is meant where none is named, or "" if that is not clear.
func (p Pod) Main() string {
	switch {
	case len(p.Containers) == 1:
		return p.Containers[0]
	case slices.Contains(p.Containers, p.Default):
		return p.Default
	}
	return ""
}
