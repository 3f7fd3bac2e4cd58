package server

import (
	"context"
	"encoding/json"
	"sync"

	"github.com/sourcegraph/jsonrpc2"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/progress"
)

type notification struct {
	JSONRPC string `json:"jsonrpc"`
	Method  string `json:"method"`
	Params  any    `json:"params"`
}

// reportProgress has nothing left to do: [session.Handle] notes the call before it reads the next.
func reportProgress(context.Context) (struct{}, error) { return struct{}{}, nil }

// relayProgress sends what the work of the returned context waits for. Nothing is sent once stop has returned.
func (c *session) relayProgress(ctx context.Context, id jsonrpc2.ID) (_ context.Context, stop func()) {
	ctx, reports := progress.Listen(ctx)
	rawID, _ := json.Marshal(id) // a string or a number
	stopped := make(chan struct{})
	var relaying sync.WaitGroup
	relaying.Go(func() {
		for {
			select {
			case <-stopped:
				return
			case text := <-reports:
				// A write that fails ends the session.
				_ = c.WriteObject(notification{"2.0", api.NotifyProgress, api.Progress{ID: rawID, Message: text}})
			}
		}
	})
	return ctx, func() {
		close(stopped)
		relaying.Wait()
	}
}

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
