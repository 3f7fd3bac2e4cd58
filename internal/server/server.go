// Package server speaks JSON-RPC 2.0, one value per line, on the daemon's Unix socket.
//
// It checks who calls and the shape of what they send. The [Service] checks the values.
package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// limits bound what clients can take. docs/socket-api.md states them.
type limits struct {
	connections int64
	// inFlight is per connection, so that one client cannot starve another.
	inFlight int64
	// write is how long a client may leave a reply unread.
	write time.Duration
}

const (
	// maxLingering bounds the refused connections that are kept open for their peers to read why.
	maxLingering = 16
	acceptPause  = 100 * time.Millisecond
)

type server struct {
	routes map[string]route
	log    *slog.Logger
	limits limits
	count  func(method string, err error, took time.Duration)

	served, lingering *semaphore.Weighted
	running           sync.WaitGroup
}

// Option adjusts [Serve].
type Option func(*server)

// CountWith passes each request that gets an audit line to count as well.
func CountWith(count func(method string, err error, took time.Duration)) Option {
	return func(s *server) { s.count = count }
}

// Serve answers requests until ctx ends. It then removes the socket, cancels the requests in flight,
// and returns when they have ended. The lock is held until l is closed.
func Serve(ctx context.Context, l *Listener, svc Service, log *slog.Logger, options ...Option) error {
	// Both leave room for other calls beside a full queue of waiting ones, and all the subscribers.
	return serve(ctx, l, svc, log, limits{connections: 512, inFlight: 160, write: 10 * time.Second}, options...)
}

func serve(ctx context.Context, l *Listener, svc Service, log *slog.Logger, lim limits, options ...Option) error {
	s := &server{
		routes:    withDiscover(routes(svc)),
		log:       log,
		limits:    lim,
		count:     func(string, error, time.Duration) {},
		served:    semaphore.NewWeighted(lim.connections),
		lingering: semaphore.NewWeighted(maxLingering),
	}
	for _, option := range options {
		option(s)
	}
	defer s.running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	s.running.Go(func() {
		<-ctx.Done()
		_ = l.socket.Close()
	})

	for {
		conn, err := l.socket.AcceptUnix()
		switch {
		case err == nil:
			s.admit(ctx, conn, l.UID)
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, net.ErrClosed):
			return fmt.Errorf("accept on the socket: %w", err)
		default:
			// A shortage of descriptors or memory passes.
			log.Warn("cannot accept a connection", "error", err)
			select {
			case <-ctx.Done():
			case <-time.After(acceptPause):
			}
		}
	}
}

func (s *server) admit(ctx context.Context, conn *net.UnixConn, uid uint32) {
	caller, err := peerOf(conn)
	switch {
	case err != nil:
		s.refuse(conn, caller, err)
	case caller.uid != uid:
		s.refuse(conn, caller, api.Errorf(api.ErrDenied,
			"only root may use gpuhotplugd, and the caller has UID %d: run it with sudo", caller.uid))
	case !s.served.TryAcquire(1):
		s.refuse(conn, caller, api.Errorf(api.ErrUnavailable,
			"gpuhotplugd is at its limit of %d connections: close idle ones and retry", s.limits.connections))
	default:
		s.running.Go(func() {
			defer s.served.Release(1)
			s.serveConn(ctx, conn, caller)
		})
	}
}

// refuse tells the peer why it is not served, without parsing anything that it sent.
func (s *server) refuse(conn *net.UnixConn, caller peer, why error) {
	s.log.Warn("refused a connection", "peer", caller, "error", why)
	// The buffer of a new socket is empty, so this does not block.
	err := newStream(conn, s.limits.write).writeError(nil, rpcError(why))
	if err != nil || !s.lingering.TryAcquire(1) {
		_ = conn.Close()
		return
	}
	s.running.Go(func() {
		defer s.lingering.Release(1)
		linger(conn)
	})
}
