package ondemand

import (
	"context"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/observe/journal"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podapi"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Caller is the container that a request comes from.
type Caller struct {
	Target target.Target
	// ContainerID identifies the run of the container.
	ContainerID string
	// Limit is the container's limit of [podapi.Resource].
	Limit int
}

// Reply is where the answer to a request goes.
type Reply interface {
	Note(text string)
	OK(podapi.Status)
}

// Handle serves one request, until ctx ends if the request keeps GPUs in use. Its error is fit for the container to read.
func (s *Service) Handle(ctx context.Context, caller Caller, req podapi.Request, reply Reply) error {
	var c *containerState
	s.locked(func() {
		c = s.stateOf(caller.Target)
		c.optedIn = true
		c.requests++
	})
	defer s.locked(func() { c.requests-- })
	var err error
	switch req.Method {
	case podapi.MethodStatus:
		reply.OK(s.status(c, caller))
	case podapi.MethodDetach:
		err = s.detach(ctx, c, caller, req.Force, reply)
	case podapi.MethodHold:
		err = s.use(ctx, c, caller, req, reply)
	default:
		s.locked(func() { c.refusal = "" })
		if err = s.use(ctx, c, caller, req, reply); err != nil && ctx.Err() == nil {
			s.locked(func() { c.refusal = advice.OneLine(err) })
		}
	}
	return redactError(err)
}

// Explain says for each container of a pod why its latest request for GPUs failed, if it did.
func (s *Service) Explain(podUID string) (reasons []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.containers {
		if c.target.PodUID == podUID && c.refusal != "" {
			reasons = append(reasons, "the latest request from inside container "+c.target.Container+" failed: "+c.refusal)
		}
	}
	slices.Sort(reasons)
	return reasons
}

func (s *Service) detach(ctx context.Context, c *containerState, caller Caller, force bool, reply Reply) error {
	if err := c.changes.Wait(ctx); err != nil {
		return err
	}
	if err := c.detaching.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.detaching.Release(1)
	var connections int
	s.locked(func() {
		// A program's GPU that is still being attached could be there by the time of the detach.
		if slices.ContainsFunc(c.attachments, func(a api.Attachment) bool { return a.Source == api.SourcePod && a.Reason == "" }) {
			connections = len(c.connections)
		}
		c.detachReason = "`gpu detach` was run"
	})
	defer s.locked(func() { c.detachReason = "" })
	if connections > 0 && !force {
		return refuse(api.ErrBusy, "a program of this container has called CUDA or runs under `gpu run`: end it, or use `gpu detach --force`")
	}
	start := time.Now()
	result, err := s.deps.Manager.DetachForPod(ctx, c.target, force)
	if len(result.Attachments) > 0 || err != nil {
		s.audit(c, "detach", result, err, start)
	}
	if err != nil {
		return err
	}
	status := s.status(c, caller)
	status.Attachments, status.Warnings = withoutSlavePods(result.Attachments), ownWarnings(result.Warnings)
	reply.OK(status)
	return nil
}

func (s *Service) status(c *containerState, caller Caller) podapi.Status {
	status := podapi.Status{Limit: caller.Limit, ReleaseAfter: api.Duration(s.deps.Config.Get().OnDemand.ReleaseAfter), Waiting: s.waiting(c)}
	s.locked(func() {
		status.Attachments, status.Kept, status.LastLoss = withoutSlavePods(c.attachments), isKept(c.attachments), c.lastLoss
	})
	return status
}

func isKept(list []api.Attachment) bool {
	return slices.ContainsFunc(list, func(a api.Attachment) bool { return a.Kept })
}

func (s *Service) audit(c *containerState, action string, result api.Result, err error, start time.Time) {
	took := time.Since(start)
	journal.Audit(s.deps.Log.With("target", c.target.String(), "action", action), api.SourcePod, result, err, took)
	s.deps.Count(api.SourcePod, err, took)
}
