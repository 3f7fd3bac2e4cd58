package main

import (
	"context"
	"sync"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// service passes each request to the present node, so that the socket stays while the node is replaced.
type service struct {
	observers *observers

	mu   sync.RWMutex
	node *node
}

// replace ends the present node, as a stop of the daemon would, and starts the next. Requests wait meanwhile.
func (s *service) replace(next func() (*node, error)) error {
	s.node.retire()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.node.stop()
	n, err := next()
	if err == nil {
		s.node = n
	}
	return err
}

func call[T any](ctx context.Context, s *service, method func(*node, context.Context) (T, error)) (result T, err error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if s.node.serving.Err() != nil {
		return result, api.Errorf(api.ErrUnavailable, "the daemon is connecting to a kubelet or runtime that has moved: retry")
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.node.serving, cancel)()
	return method(s.node, ctx)
}

func (s *service) Attach(ctx context.Context, req api.AttachRequest) (api.Result, error) {
	return call(ctx, s, func(n *node, ctx context.Context) (api.Result, error) { return n.warnOfUse(n.Attach(ctx, req)) })
}

func (s *service) Detach(ctx context.Context, req api.DetachRequest) (api.Result, error) {
	return call(ctx, s, func(n *node, ctx context.Context) (api.Result, error) { return n.Detach(ctx, req) })
}

func (s *service) Scale(ctx context.Context, req api.ScaleRequest) (api.Result, error) {
	return call(ctx, s, func(n *node, ctx context.Context) (api.Result, error) { return n.warnOfUse(n.Scale(ctx, req)) })
}

func (s *service) Move(ctx context.Context, req api.MoveRequest) (api.Result, error) {
	return call(ctx, s, func(n *node, ctx context.Context) (api.Result, error) { return n.warnOfUse(n.Move(ctx, req)) })
}

func (s *service) Renew(ctx context.Context, req api.RenewRequest) (api.Result, error) {
	return call(ctx, s, func(n *node, ctx context.Context) (api.Result, error) { return n.Renew(ctx, req) })
}

func (s *service) List(ctx context.Context, req api.ListRequest) (api.ListResult, error) {
	return call(ctx, s, func(n *node, ctx context.Context) (api.ListResult, error) { return n.List(ctx, req) })
}

func (s *service) GPUs(ctx context.Context) (api.GPUsResult, error) {
	return call(ctx, s, (*node).gpusWithUsage)
}

func (s *service) Status(ctx context.Context) (api.Status, error) {
	return call(ctx, s, (*node).Status)
}
