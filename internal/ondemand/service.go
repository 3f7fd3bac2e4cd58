// Package ondemand serves the GPUs that programs ask for from inside their containers, and returns them once they are unused.
//
// A container opts in with a limit of [podapi.Resource]. The kubelet gives it units of that resource, and with them a socket.
//
// The container keeps its GPUs for as long as one of its programs has a connection open that has asked for them.
package ondemand

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Manager changes a container's GPUs. The methods are those of hotplug.Manager.
type Manager interface {
	ServePod(context.Context, target.PodRequest) (api.Result, error)
	KeepForPod(t target.Target, ttl, maxTTL time.Duration) error
	DetachForPod(ctx context.Context, t target.Target, force bool) (api.Result, error)
	ReleaseForPod(context.Context, target.Target) (api.Result, error)
	IsHeld(target.Target) (bool, error)
	IsWanted(target.Target) bool
}

// Queue is the node's queue of requests.
type Queue interface {
	Queue() []api.Waiter
	QueueChanged() <-chan struct{}
}

// Dependencies are what a [Service] calls.
type Dependencies struct {
	Manager Manager
	Queue   Queue
	Config  *config.Live
	// Count counts a request for the metrics.
	Count func(method string, err error, took time.Duration)
	Log   *slog.Logger
}

// Service serves the requests of containers whose identity is known. [Node] finds that out.
type Service struct {
	deps Dependencies
	// changed has a value when a container may need a goroutine that releases its GPUs.
	changed chan struct{}

	// mu guards the remaining fields, and those of each containerState. It is never held during a call.
	mu sync.Mutex
	// started is when the clients of an earlier daemon could first connect again. While it is zero, no GPU is released.
	started    time.Time
	containers map[target.Target]*containerState
}

// New returns a service. It releases no GPU until [Service.Run] is called.
func New(deps Dependencies) *Service {
	return &Service{deps: deps, started: time.Now(), changed: make(chan struct{}, 1), containers: map[target.Target]*containerState{}}
}

// Run releases unused GPUs until ctx ends. It does so even if on-demand GPUs have been turned off since they were attached.
func (s *Service) Run(ctx context.Context) {
	var releasers sync.WaitGroup
	defer releasers.Wait()
	for {
		s.mu.Lock()
		for _, c := range s.containers {
			if !c.releasing && c.hasReleasable() {
				c.releasing = true
				releasers.Go(func() { s.releaseWhenUnused(ctx, c) })
			}
		}
		s.mu.Unlock()
		select {
		case <-ctx.Done():
			return
		case <-s.changed:
		}
	}
}

// Update takes all of the node's attachments after each change, before the request that made the change goes on. It does not block.
func (s *Service) Update(all []api.Attachment) {
	byTarget := map[target.Target][]api.Attachment{}
	for _, a := range all {
		t := target.Target{Namespace: a.Namespace, Pod: a.Pod, PodUID: a.PodUID, Container: a.Container}
		byTarget[t] = append(byTarget[t], a)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for t := range byTarget {
		s.stateOf(t)
	}
	for _, c := range s.containers {
		c.setAttachments(byTarget[c.target])
	}
	maps.DeleteFunc(s.containers, func(_ target.Target, c *containerState) bool { return c.isForgettable() })
	async.Notify(s.changed)
}

// pauseReleases keeps the GPUs of an earlier daemon until resume is called, since the programs that use them cannot connect before that.
func (s *Service) pauseReleases() (resume func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.ContainsFunc(slices.Collect(maps.Values(s.containers)), (*containerState).hasReleasable) {
		return func() {}
	}
	s.started = time.Time{}
	return sync.OnceFunc(func() { s.locked(func() { s.started = time.Now() }) })
}

// Retain forgets what it remembers of containers whose pods have gone. exists gets a target without its pod's UID.
func (s *Service) Retain(exists func(target.Target) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.containers, func(key target.Target, c *containerState) bool {
		key.PodUID = ""
		return c.isIdle() && !exists(key)
	})
}

// stateOf needs s.mu.
func (s *Service) stateOf(t target.Target) *containerState {
	if s.containers[t] == nil {
		s.containers[t] = newContainerState(t)
	}
	return s.containers[t]
}

// locked runs a function that reads or changes the fields of a containerState.
func (s *Service) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}
