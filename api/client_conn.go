package api

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"net"
	"syscall"
)

// maxLine is far above any real answer. It bounds what a socket of some other program can make us read.
const maxLine = 64 << 20

// askForProgress has no id, so a daemon that does not know the method says nothing.
const askForProgress = `{"jsonrpc":"2.0","method":"` + MethodReportProgress + `"}` + "\n"

// message is an answer, or a notification if it has a Method.
type message struct {
	Method string          `json:"method"`
	Params json.RawMessage `json:"params"`
	Result json.RawMessage `json:"result"`
	Error  *struct {
		Message string `json:"message"`
		Data    struct {
			Kind      Kind      `json:"kind"`
			Processes []Process `json:"processes"`
		} `json:"data"`
	} `json:"error"`
}

// conversation is a connection that carries one request. It has no time limit but that of its context.
type conversation struct {
	ctx    context.Context
	socket string
	lines  *bufio.Scanner
	// report is nil unless the caller wants progress.
	report   func(string)
	writeErr error
	close    func()
	// waited says that progress was heard, and lost that the connection has ended.
	waited, lost bool
}

// open connects and sends the request.
func (c *Client) open(ctx context.Context, method string, params any) (*conversation, error) {
	request, err := json.Marshal(map[string]any{"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
	if err != nil {
		return nil, Errorf(ErrInvalid, "encode the %s request: %w", method, err)
	}
	conn, err := c.dial(ctx)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	v := &conversation{ctx: ctx, socket: c.socket, lines: bufio.NewScanner(conn), close: func() {
		stop()
		_ = conn.Close()
	}}
	v.lines.Buffer(nil, maxLine)
	// Half a line is a lost connection, and not a bad answer.
	v.lines.Split(func(data []byte, _ bool) (int, []byte, error) { return bufio.ScanLines(data, false) })
	if v.report = progressOf(ctx); v.report != nil || waitOf(params) > 0 {
		request = append([]byte(askForProgress), request...)
	}
	// A daemon that refuses the connection may have said why and closed it, so a failed write is not the last word.
	_, v.writeErr = conn.Write(append(request, '\n'))
	return v, nil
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
