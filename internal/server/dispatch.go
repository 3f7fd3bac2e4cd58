package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/sourcegraph/jsonrpc2"

	"github.com/gpuhotplug/gpuhotplug/api"
)

func (s *server) answer(ctx context.Context, caller peer, req *jsonrpc2.Request) *jsonrpc2.Response {
	resp := &jsonrpc2.Response{ID: req.ID}
	route, known := s.routes[req.Method]
	if !known {
		resp.Error = protocolError(jsonrpc2.CodeMethodNotFound, "unknown method %.64q: this gpuhotplugd has %s",
			req.Method, strings.Join(slices.Sorted(maps.Keys(s.routes)), ", "))
		return resp
	}
	var params json.RawMessage
	if req.Params != nil {
		params = *req.Params
	}

	start := time.Now()
	result, err := s.call(ctx, route.call, params)
	if route.audited {
		took := time.Since(start)
		s.log.Info(req.Method, "peer", caller, "params", fmt.Sprintf("%.1024s", params),
			outcome(result, err), "duration", took.Round(time.Microsecond), "audit", true)
		s.count(req.Method, err, took)
	}
	if err == nil {
		err = resp.SetResult(result)
	}
	if err != nil {
		resp.Error = rpcError(err)
	}
	return resp
}

func (s *server) call(ctx context.Context, call handler, params json.RawMessage) (result any, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			s.log.Error("a request panicked", "panic", cause, "stack", string(debug.Stack()))
			err = api.Errorf(api.ErrInternal, "gpuhotplugd hit a bug: report it with the output of `journalctl -u gpuhotplugd`")
		}
	}()
	result, err = call.serve(ctx, params)
	if ctx.Err() != nil && errors.Is(err, context.Canceled) && api.AsError(err).Kind == api.ErrInternal {
		err = api.Errorf(api.ErrUnavailable, "gpuhotplugd is stopping, or the caller left: %w", err)
	}
	return result, err
}

// outcome is the part of an audit line that says how the request ended.
func outcome(result any, err error) slog.Attr {
	if err != nil {
		return slog.Group("", "outcome", string(api.AsError(err).Kind), "error", err.Error())
	}
	changed, _ := result.(api.Result)
	var gpus, pods []string
	for _, a := range changed.Attachments {
		gpus, pods = append(gpus, a.GPU.UUID), append(pods, a.Namespace+"/"+a.Pod)
	}
	return slog.Group("", "outcome", "ok", "gpus", strings.Join(gpus, ","), "pods", strings.Join(pods, ","))
}
