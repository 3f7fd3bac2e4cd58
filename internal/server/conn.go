package server

import (
	"context"
	"io"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sourcegraph/jsonrpc2"
	"golang.org/x/sync/semaphore"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// session is one connection. It is both the ObjectStream and the Handler of a [jsonrpc2.Conn].
type session struct {
	*stream
	server *server
	caller peer

	// ctx is that of the requests. It ends on shutdown, and when no answer can reach the peer.
	ctx      context.Context
	cancel   context.CancelFunc
	slots    *semaphore.Weighted
	inFlight sync.WaitGroup

	// wantsProgress is Handle's alone.
	wantsProgress bool
	subscribed    atomic.Bool
}

func (s *server) serveConn(ctx context.Context, conn *net.UnixConn, caller peer) {
	watched, err := conn.File()
	if err != nil {
		s.refuse(conn, caller, api.Errorf(api.ErrUnavailable, "watch the connection: %w: retry", err))
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	c := &session{
		stream: newStream(conn, s.limits.write),
		server: s,
		caller: caller,
		ctx:    ctx,
		cancel: cancel,
		slots:  semaphore.NewWeighted(s.limits.inFlight),
	}
	// The library closes the stream when its context ends, which would lose the answers given during shutdown.
	rpc := jsonrpc2.NewConn(context.WithoutCancel(ctx), c, c,
		jsonrpc2.SetLogger(slog.NewLogLogger(s.log.Handler(), slog.LevelDebug)))

	awaitHangup(ctx, watched)
	cancel()
	_ = watched.Close()
	_ = conn.SetReadDeadline(time.Now())
	<-rpc.DisconnectNotify()
	_ = conn.Close()
}

// ReadObject holds back the end of the input until every request is answered, because the library then closes the stream.
func (c *session) ReadObject(v any) error {
	if err := c.stream.ReadObject(v); err == nil && c.ctx.Err() == nil {
		return nil
	}
	c.inFlight.Wait()
	return io.EOF
}

// Close wakes serveConn, which closes the socket.
func (c *session) Close() error {
	c.cancel()
	return nil
}

// Handle starts a request. At the limit it blocks, so the connection is not read until one ends.
func (c *session) Handle(_ context.Context, rpc *jsonrpc2.Conn, req *jsonrpc2.Request) {
	if err := c.slots.Acquire(c.ctx, 1); err != nil {
		return
	}
	withProgress := c.wantsProgress
	c.wantsProgress = c.wantsProgress || req.Method == api.MethodReportProgress
	c.inFlight.Go(func() {
		defer c.slots.Release(1)
		if req.Notif {
			c.server.answer(c.ctx, c.caller, req)
		} else {
			c.respond(rpc, req, withProgress)
		}
	})
}

// respond sends a call's progress, then its answer, then the events that it subscribed to.
func (c *session) respond(rpc *jsonrpc2.Conn, req *jsonrpc2.Request, withProgress bool) {
	sub := &subscription{session: c}
	ctx, stop := context.WithValue(c.ctx, subscriptionKey{}, sub), func() {}
	if withProgress {
		ctx, stop = c.relayProgress(ctx, req.ID)
	}
	resp := c.server.answer(ctx, c.caller, req)
	stop()
	if err := rpc.SendResponse(c.ctx, resp); err != nil {
		c.server.log.Debug("cannot answer", "peer", c.caller, "error", err)
		return
	}
	sub.send(c.ctx)
}
