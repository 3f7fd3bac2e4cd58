package api

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"syscall"
)

// maxResponse is far above any real answer. It bounds what a socket of some other program can make us read.
const maxResponse = 64 << 20

type response struct {
	Result json.RawMessage `json:"result"`
	Error  *struct {
		Message string `json:"message"`
		Data    struct {
			Kind      Kind      `json:"kind"`
			Processes []Process `json:"processes"`
		} `json:"data"`
	} `json:"error"`
}

// call makes one request. requestID is empty for a method that changes nothing.
func call[T any](ctx context.Context, c *Client, method string, params any, requestID string) (T, error) {
	var result T
	request, err := json.Marshal(map[string]any{"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
	if err != nil {
		return result, Errorf(ErrInvalid, "encode the %s request: %w", method, err)
	}
	conn, err := c.dial(ctx)
	if err != nil {
		return result, err
	}
	defer func() { _ = conn.Close() }()

	line, err := exchange(ctx, conn, request)
	if err == nil {
		err = c.decode(line, &result)
	}
	if failure := AsError(err); failure != nil && failure.Kind == ErrUnavailable && requestID != "" {
		failure.Message += fmt.Sprintf("; retry with request ID %s, so that it happens only once", requestID)
		return result, failure
	}
	return result, err
}

func (c *Client) dial(ctx context.Context) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", c.socket)
	switch {
	case err == nil:
		return conn, nil
	case errors.Is(err, fs.ErrPermission):
		return nil, Errorf(ErrDenied, "only root may use gpuhotplugd (%w): run it with sudo", err)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return nil, Errorf(ErrUnavailable, "gpuhotplugd is not running (%w): start it with `sudo systemctl start gpuhotplugd`", err)
	case ctx.Err() != nil:
		return nil, Errorf(ErrUnavailable, "nothing was sent to gpuhotplugd: %w", ctx.Err())
	default:
		return nil, Errorf(ErrUnavailable, "cannot reach gpuhotplugd (%w): check the socket's path and `systemctl status gpuhotplugd`", err)
	}
}

func exchange(ctx context.Context, conn net.Conn, request []byte) ([]byte, error) {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	// A daemon that refuses the connection may have said why and closed it, so a failed write is not the last word.
	_, writeErr := conn.Write(append(request, '\n'))
	line, readErr := bufio.NewReader(io.LimitReader(conn, maxResponse)).ReadBytes('\n')
	switch {
	case readErr == nil:
		return line, nil
	case ctx.Err() != nil:
		return nil, Errorf(ErrUnavailable, "stopped waiting for gpuhotplugd: %w", ctx.Err())
	default:
		return nil, Errorf(ErrUnavailable, "gpuhotplugd went away before it answered (%w): see `systemctl status gpuhotplugd`",
			cmp.Or(writeErr, readErr))
	}
}

func (c *Client) decode(line []byte, result any) error {
	var resp response
	err := json.Unmarshal(line, &resp)
	if err == nil && resp.Error != nil {
		return &Error{
			Kind:      cmp.Or(resp.Error.Data.Kind, ErrInternal),
			Message:   resp.Error.Message,
			Processes: resp.Error.Data.Processes,
		}
	}
	if err == nil {
		err = json.Unmarshal(resp.Result, result)
	}
	if err != nil {
		return Errorf(ErrInternal, "cannot read the answer from %s (%w): check that it is gpuhotplugd's socket", c.socket, err)
	}
	return nil
}
