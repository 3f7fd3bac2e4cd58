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
