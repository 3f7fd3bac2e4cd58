// Package annotation is the protocol of self-service: the annotations with which a pod asks for GPUs, and the Events with
// which its node answers. The daemon and `kubectl gpu` share it, so it must build on macOS and Windows too.
package annotation

import (
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// These are the keys of a pod's annotations.
const (
	GPUs       = "gpuhotplug.io/gpus"
	Container  = "gpuhotplug.io/container"
	TTL        = "gpuhotplug.io/ttl"
	Idle       = "gpuhotplug.io/idle"
	IdlePolicy = "gpuhotplug.io/idle-policy"
	RequestID  = target.RequestIDKey
	Wait       = "gpuhotplug.io/wait"
	// ReplyID is not part of the request. Each new value gets a [Reply].
	ReplyID = target.ReplyIDKey
)

// RequestKeys returns the keys that make up a request.
func RequestKeys() []string { return []string{GPUs, Container, TTL, Idle, IdlePolicy, RequestID, Wait} }

// Request is what a pod's annotations ask for. It does not depend on the node's settings, so it is still the same
// request after a reload. Defaults and limits are applied each time that it is used.
type Request struct {
	Target          target.Target
	Count           Value[int]
	ID              string
	TTL, Idle, Wait Value[time.Duration]
	IdlePolicy      api.IdlePolicy
}

// Empty asks for no GPUs, which detaches all that the annotation attached to any of the pod's containers.
func Empty(pod target.Target) Request { return Request{Target: pod.WholePod()} }

// WantsGPUs is false for a request that only returns GPUs.
func (r Request) WantsGPUs() bool { return r.Count.Value > 0 }

// WithoutWait returns the request with no limit on its wait.
func (r Request) WithoutWait() Request {
	r.Wait = Value[time.Duration]{}
	return r
}

// Value is a parsed annotation, and its text for messages.
type Value[T any] struct {
	Text  string
	Value T
}

// IsSet reports whether the pod sets the annotation.
func (v Value[T]) IsSet() bool { return v.Text != "" }

// Or returns fallback if the pod does not set the annotation.
func (v Value[T]) Or(fallback T) T {
	if !v.IsSet() {
		return fallback
	}
	return v.Value
}
