// Package ledger is the durable record of what should be true on the node, and the only state that the core's packages share.
// It is stored as one JSON file.
package ledger

import (
	"crypto/rand"
	"slices"
	"strings"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Version is the newest format. Every later release must open it: see testdata. Format 2 adds the terms of on-demand GPUs,
// and format 3 the pods' labels. The JSON keys belong to the format, so some differ from the names of their fields.
const Version = 3

// State is the whole ledger.
type State struct {
	Version int `json:"version"`
	// BootID is the boot to which the records belong. No grant survives a reboot.
	BootID string `json:"bootID"`
	// Rebuilding says that the previous ledger was missing or corrupt, so there may be slave pods that this one lacks.
	Rebuilding         bool                `json:"rebuilding,omitempty"`
	Attachments        Attachments         `json:"attachments,omitempty"`
	Grants             []Grant             `json:"grants,omitempty"`
	Receipts           []Receipt           `json:"receipts,omitempty"`
	Queue              []QueueEntry        `json:"queue,omitempty"`
	AnnotationRequests []AnnotationRequest `json:"wishes,omitempty"`
}

// oldestFormat returns the oldest format that can hold the state. The file is written in that format, so that a node can be
// rolled back for as long as it does not use the newer features.
func (s State) oldestFormat() int {
	uses := func(feature func(Attachment) bool) bool {
		return s.Attachments.Any(feature) || slices.ContainsFunc(s.Receipts, func(r Receipt) bool { return r.Attachments.Any(feature) })
	}
	switch {
	case uses(func(a Attachment) bool { return a.Labels != api.Labels{} }):
		return 3
	case uses(Attachment.IsFromPod):
		return 2
	}
	return 1
}

// Attachment is one GPU in one container.
type Attachment struct {
	ID string `json:"id"`
	// Phase is changed only by [State.Transition].
	Phase  Phase         `json:"phase"`
	Node   string        `json:"node"`
	Target target.Target `json:"target"`
	Gang   string        `json:"gang,omitempty"`
	// Request is the ID of the request that asked for the GPU.
	Request  string `json:"request,omitempty"`
	Resource string `json:"resource"`
	// SlavePod is empty before the GPU is reserved, and after its slave pod was lost.
	SlavePod string `json:"slavePod,omitempty"`
	// DeviceID is the device plugin's name for the GPU, or its UUID with DRA.
	DeviceID   string       `json:"deviceID,omitempty"`
	GPU        device.GPU   `json:"gpu,omitzero"`
	AttachedAt time.Time    `json:"attachedAt,omitzero"`
	Terms      target.Terms `json:"terms,omitzero"`
	Lease      Lease        `json:"lease,omitzero"`
	// Labels are kept here because the chargeback record is written when the pod may be gone.
	Labels api.Labels `json:"labels,omitzero"`
	// From is the ID of the source, while this attachment is the destination of an unfinished move.
	From string `json:"from,omitempty"`
	// Mislabelled says that the slave pod may name another target. The container gets no access until it is relabelled.
	Mislabelled bool `json:"mislabelled,omitempty"`
	// Revocation is set in the phases Revoking and Releasing.
	Revocation Revocation `json:"leave,omitzero"`

	// The remaining fields are observations, which are not stored.

	// Waiting is the state to show instead of attached, while the container cannot be given the GPU.
	Waiting api.AttachmentState `json:"-"`
	// IdleHolders are the PIDs that were seen idle when the GPU was revoked for idleness. No other process is killed for that.
	IdleHolders []int `json:"-"`
}

// NewID returns a random ID for an attachment, a gang or a request.
func NewID() string { return strings.ToLower(rand.Text()[:16]) }

// Uptime is a point in time, measured from boot so that no step of the wall clock changes it. It is meaningless after a reboot.
type Uptime = api.Duration

// WallTime returns what the wall clock will show at the uptime then.
func WallTime(then, now Uptime) time.Time {
	return time.Now().Add(time.Duration(then - now)).UTC().Truncate(time.Second)
}

// Lease is when an attachment ends. The zero value never ends.
type Lease struct {
	Ends Uptime `json:"endsAtUptime"`
	// ExpiresAt is the same moment by the wall clock when the lease started. It is only for display.
	ExpiresAt time.Time `json:"expiresAt"`
}

// NewLease returns a lease that starts now, or no lease for a ttl of 0.
func NewLease(ttl api.Duration, now Uptime) Lease {
	if ttl == 0 {
		return Lease{}
	}
	return Lease{Ends: now + ttl, ExpiresAt: WallTime(now+ttl, now)}
}

// Revocation says why a GPU is taken back, and what happens to the processes that hold it.
type Revocation struct {
	Reason Reason `json:"reason"`
	// Request is the ID of the detach or move, if one asked for the revocation.
	Request string `json:"request,omitempty"`
	OnBusy  OnBusy `json:"onBusy"`
	// Grace is the time from SIGTERM to SIGKILL. KillAt is when SIGKILL is due, and is zero until the grace period has started.
	Grace  api.Duration `json:"grace,omitempty"`
	KillAt time.Time    `json:"killAt,omitzero"`
}

// KillWithin returns a revocation that kills holders after at most this grace period. It never postpones a SIGKILL.
func (r Revocation) KillWithin(grace api.Duration) Revocation {
	if r.OnBusy != Kill {
		r.OnBusy, r.Grace, r.KillAt = Kill, grace, time.Time{}
	}
	r.Grace = min(r.Grace, grace)
	if latest := time.Now().Add(time.Duration(grace)); r.KillAt.After(latest) {
		r.KillAt = latest
	}
	return r
}

// Reason is why a GPU is taken back.
type Reason string

// The reasons.
const (
	Detached  Reason = "detached"
	Undone    Reason = "undone"
	PodEnded  Reason = "pod-ended"
	Reclaimed Reason = "reclaimed"
	Taken     Reason = "taken"
	Rebooted  Reason = "rebooted"
	Expired   Reason = "expired"
	Idle      Reason = "idle"
	OverQuota Reason = "over-quota"
	// Moving can still be cancelled. It becomes Moved once the destination is attached.
	Moving Reason = "moving"
	Moved  Reason = "moved"
)

// Explain returns the reason as a clause for the pod's owner.
func (reason Reason) Explain() string {
	switch reason {
	case Detached:
		return "it was detached"
	case Undone:
		return "its attach could not be finished"
	case PodEnded:
		return "the pod has ended, or the container will not run again"
	case Reclaimed:
		return "its slave pod was evicted"
	case Taken:
		return "it lost its reservation to another pod"
	case Rebooted:
		return "the node has rebooted"
	case Expired:
		return "its lease ended"
	case Moved:
		return "it was moved to another container"
	case OverQuota:
		return "its GPUAttachment was deleted, and the quota had no room for a new one"
	case Idle:
		return "it was idle"
	}
	return string(reason)
}

// OnBusy is what happens when a process holds the GPU after access was revoked.
type OnBusy string

// The ways to treat a holder.
const (
	// Refuse cancels the revocation, so that the container gets the GPU back.
	Refuse OnBusy = "refuse"
	// Wait keeps the GPU reserved until the holder exits.
	Wait OnBusy = "wait"
	// Kill signals the holder, if it runs in the container.
	Kill OnBusy = "kill"
)

// Grant lists what we have given to one run of a container. It is on disk before anything is given.
type Grant struct {
	Target    target.Target   `json:"target"`
	Container Container       `json:"container"`
	Devices   []GrantedDevice `json:"gifts,omitempty"`
}

// Container identifies one run of a container.
type Container struct {
	ID     string `json:"id"`
	PID    int    `json:"pid"`
	Cgroup string `json:"cgroup"`
}

// GrantedDevice is a device for which the container lacked the cgroup rule, the device file, or both.
// What the container had before is not recorded, and so is never taken away.
type GrantedDevice struct {
	device.File
	// Rule says that we added the cgroup rule, and Created that we created the file.
	Rule    bool `json:"rule"`
	Created bool `json:"file"`
}

// AnnotationRequest is what a pod's annotations last asked for. It is recorded so that it is served only once.
type AnnotationRequest struct {
	// Pod has no container.
	Pod       target.Target `json:"pod"`
	Count     int           `json:"count"`
	RequestID string        `json:"requestID,omitempty"`
	// Request is the ID of the request that serves the annotation. It is empty once that request has succeeded.
	Request string `json:"request,omitempty"`
	// Due is how many GPUs the container lacked when the pod asked. A GPU that is taken back later is not replaced.
	Due int `json:"due,omitempty"`
}

// clone copies what an edit may change in place. Edits replace the other slices as a whole.
func (s State) clone() State {
	s.Attachments, s.Grants, s.Receipts = slices.Clone(s.Attachments), slices.Clone(s.Grants), slices.Clone(s.Receipts)
	s.Queue, s.AnnotationRequests = slices.Clone(s.Queue), slices.Clone(s.AnnotationRequests)
	for i := range s.Grants {
		s.Grants[i].Devices = slices.Clone(s.Grants[i].Devices)
	}
	return s
}
