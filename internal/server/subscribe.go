package server

import (
	"context"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// subscription is how the method subscribe hands its events to the session, which sends them after the answer.
type subscription struct {
	session *session
	events  <-chan api.Event
}

type subscriptionKey struct{}

// subscribing makes a method of a source of events, whose channel is closed when the subscriber has fallen behind.
func subscribing(source func(context.Context, api.SubscribeRequest) (api.Snapshot, <-chan api.Event, error)) func(context.Context, api.SubscribeRequest) (api.Snapshot, error) {
	return func(ctx context.Context, req api.SubscribeRequest) (snapshot api.Snapshot, err error) {
		s, answered := ctx.Value(subscriptionKey{}).(*subscription)
		if !answered {
			return snapshot, api.Errorf(api.ErrInvalid, `subscribe needs an "id", for the sake of its snapshot`)
		}
		// An event does not say which subscription it is for.
		if !s.session.subscribed.CompareAndSwap(false, true) {
			return snapshot, api.Errorf(api.ErrInvalid, "this connection has a subscription already: open another")
		}
		if snapshot, s.events, err = source(ctx, req); err != nil {
			s.session.subscribed.Store(false)
		}
		return snapshot, err
	}
}

// send writes the events, if there are any, until ctx ends or the subscriber is dropped.
func (s *subscription) send(ctx context.Context) {
	c := s.session
	for s.events != nil {
		select {
		case <-ctx.Done():
			return
		case event, open := <-s.events:
			if !open {
				s.drop(ctx)
				return
			}
			if c.writePatiently(ctx, notification{"2.0", api.NotifyEvent, event}) != nil {
				return
			}
		}
	}
}

func (s *subscription) drop(ctx context.Context) {
	c := s.session
	c.server.log.Warn("dropped a subscriber that had fallen behind", "peer", c.caller)
	c.subscribed.Store(false) // first, so that it can subscribe again as soon as it has read this
	why := api.Errorf(api.ErrUnavailable, "gpuhotplugd dropped this subscriber, which left too many events unread: subscribe again, and read faster")
	_ = c.writePatiently(ctx, notification{"2.0", api.NotifyDropped, why})
}
