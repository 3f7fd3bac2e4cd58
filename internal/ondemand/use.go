package ondemand

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podapi"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// shortestWait is how long a request with a shorter wait may still wait for the container's own earlier requests.
const shortestWait = 2 * time.Second

// use serves the methods that need GPUs. The connection is counted from before the attach, so the GPUs cannot be
// released before the program has opened them.
func (s *Service) use(ctx context.Context, c *containerState, caller Caller, req podapi.Request, reply Reply) error {
	count, err := s.checkLimits(caller, req)
	if err != nil {
		return err
	}
	deadline := time.Now().Add(time.Duration(req.WaitMillis) * time.Millisecond)
	bounded, cancel := context.WithTimeout(ctx, max(time.Until(deadline), shortestWait))
	defer cancel()
	notes, remove, err := s.addConnection(bounded, c, count)
	if err != nil {
		return err
	}
	defer remove()
	var result api.Result
	if count > 0 {
		s.reportLoss(c, reply)
		if result, err = s.ensureGPUs(ctx, bounded, c, caller, count, deadline, reply); err != nil {
			return err
		}
		if err := s.markServed(ctx, c, notes); err != nil {
			return err
		}
	}
	if req.Method == podapi.MethodAttach {
		if err := s.keep(bounded, c, time.Duration(req.TTL)); err != nil {
			return err
		}
	}
	status := s.status(c, caller)
	status.Warnings = ownWarnings(result.Warnings)
	reply.OK(status)
	for req.Method != podapi.MethodAttach {
		select {
		case <-ctx.Done():
			return nil
		case note := <-notes:
			reply.Note(note)
		}
	}
	return nil
}

// checkLimits returns how many GPUs the request is for.
func (s *Service) checkLimits(caller Caller, req podapi.Request) (count int, _ error) {
	settings := s.deps.Config.Get()
	count = min(cmp.Or(req.Count, caller.Limit), caller.Limit)
	switch most, maxTTL := min(settings.SelfService.MaxPerPod, settings.SelfService.MaxPerNamespace), settings.OnDemand.MaxTTL; {
	case req.Method == podapi.MethodHold:
		return 0, nil
	case req.Method == podapi.MethodAttach && req.Count > caller.Limit:
		return 0, refuse(api.ErrDenied, "the container's limit of %s is %d: ask for fewer, or raise the limit in the pod's spec", podapi.Resource, caller.Limit)
	case count > most:
		return 0, refuse(api.ErrDenied, "this node gives a pod at most %d GPUs, and %d were asked for: ask for fewer with GPUHOTPLUG_COUNT or --count", most, count)
	case maxTTL != 0 && time.Duration(req.TTL) > maxTTL:
		return 0, refuse(api.ErrDenied, "on this node a container keeps a GPU for at most %v: give a shorter --ttl", maxTTL)
	}
	return count, nil
}

// addConnection keeps the container's GPUs attached until remove is called. A program that asks for GPUs first gives up unused ones
// that others wait for, or a loop of short programs could keep them for ever.
func (s *Service) addConnection(ctx context.Context, c *containerState, count int) (notes chan string, remove func(), _ error) {
	if err := c.detaching.Acquire(ctx, 1); err != nil {
		return nil, nil, err
	}
	defer c.detaching.Release(1)
	var used bool
	s.locked(func() { used = c.isUsed() })
	if count > 0 && !used && s.deps.Manager.IsWanted(c.target) && c.changes.Allow() {
		_, _ = s.releaseIfDue(ctx, c) // If this fails, the program has a use for the GPUs.
	}
	notes = make(chan string, 4)
	s.locked(func() { c.connections[notes] = count })
	return notes, func() {
		s.locked(func() {
			delete(c.connections, notes)
			c.lastDisconnect, c.lastUse = time.Now(), time.Now()
		})
		async.Notify(c.wake)
	}, nil
}

// markServed ends a connection's wait. It fails if a release, which began while the container lacked GPUs, has taken some of them since.
func (s *Service) markServed(ctx context.Context, c *containerState, notes chan string) (err error) {
	if err := c.detaching.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.detaching.Release(1)
	s.locked(func() {
		if c.count() < c.connections[notes] {
			err = api.Errorf(api.ErrUnavailable, "a GPU was detached during the request")
		}
		c.connections[notes] = 0
	})
	return err
}

// ensureGPUs returns once the container can open count GPUs. bounded limits the wait for the container's other requests.
func (s *Service) ensureGPUs(ctx, bounded context.Context, c *containerState, caller Caller, count int, deadline time.Time, reply Reply) (api.Result, error) {
	satisfied := func() (enough bool) {
		s.locked(func() { enough = c.usable(caller.ContainerID) >= count })
		return enough
	}
	if satisfied() {
		return api.Result{}, nil
	}
	defer s.reportWait(ctx, c, deadline, reply)()
	arrived := time.Now()
	// Programs that have waited together give up together, and only the first few of them get a turn in the queue.
	orShortage := func(err error) error {
		var short bool
		s.locked(func() { short = c.lastShortage.After(arrived) })
		if short || s.waiting(c) != nil {
			return api.Errorf(api.ErrInsufficient, "an earlier request of the container has waited in vain")
		}
		return err
	}
	if err := c.attaching.Acquire(bounded, 1); err != nil {
		return api.Result{}, orShortage(err)
	}
	defer c.attaching.Release(1)
	if satisfied() {
		return api.Result{}, nil
	}
	if err := c.changes.Wait(bounded); err != nil {
		return api.Result{}, orShortage(errTooFast)
	}
	settings, start := s.deps.Config.Get(), time.Now()
	req := target.PodRequest{
		Target: c.target, Count: count, Wait: max(0, time.Until(deadline)), Terms: target.Terms{TTL: api.Duration(settings.OnDemand.MaxTTL)},
		Resource: settings.SelfService.Resource, Patience: settings.SelfService.Patience,
		PodLimit: settings.SelfService.MaxPerPod, NamespaceLimit: settings.SelfService.MaxPerNamespace,
	}
	if settings.OnDemand.Idle != 0 {
		req.Terms.Idle, req.Terms.IdlePolicy = api.Duration(settings.OnDemand.Idle), api.IdleCompute
	}
	result, err := s.deps.Manager.ServePod(ctx, req)
	s.locked(func() {
		if err == nil {
			c.verifiedRun = caller.ContainerID
		} else if errors.Is(err, api.ErrInsufficient) {
			c.lastShortage = time.Now()
		}
	})
	if len(result.Attachments) > 0 || err != nil && ctx.Err() == nil {
		s.audit(c, "attach", result, err, start)
	}
	return result, err
}

func (s *Service) keep(ctx context.Context, c *containerState, ttl time.Duration) error {
	if err := c.changes.Wait(ctx); err != nil {
		return errTooFast
	}
	start := time.Now()
	err := s.deps.Manager.KeepForPod(c.target, ttl, s.deps.Config.Get().OnDemand.MaxTTL)
	var result api.Result
	s.locked(func() { result.Attachments = c.attachments })
	s.audit(c, "keep", result, err, start)
	return err
}
