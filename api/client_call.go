package api

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"
)

// call makes one request. requestID is empty for a method that changes nothing.
func call[T any](ctx context.Context, c *Client, method string, params any, requestID string) (T, error) {
	var result T
	var resendUntil time.Time
	sent, waitEnds := false, time.Now().Add(waitOf(params))
	err := c.persistUntil(ctx, &resendUntil, func() error {
		v, err := c.open(ctx, method, params)
		if err != nil {
			return err
		}
		defer v.close()
		sent = true
		err = v.result(&result)
		// A request that was queueing comes back for its place. One that was refused outright has its answer.
		if v.waited || v.lost {
			resendUntil = waitEnds
		}
		return err
	})
	if failure := AsError(err); failure != nil && failure.Kind == ErrUnavailable && sent && requestID != "" {
		failure.Message += fmt.Sprintf("; retry with request ID %s, so that it happens only once", requestID)
		return result, failure
	}
	return result, err
}

// result waits for the answer. Of the notifications before it, it passes on progress and skips the rest.
func (v *conversation) result(dst any) error {
	for {
		m, err := v.next()
		var progress Progress
		switch {
		case err != nil:
			return err
		case m.Method == "":
			return v.decode(m.Result, dst)
		case m.Method == NotifyProgress && json.Unmarshal(m.Params, &progress) == nil:
			if v.waited = true; v.report != nil {
				v.report(progress.Message)
			}
		}
	}
}

// next reads one message. An answer that is an error is returned as that error.
func (v *conversation) next() (m message, err error) {
	switch {
	case v.lines.Scan():
	case v.ctx.Err() != nil:
		return m, Errorf(ErrUnavailable, "stopped waiting for gpuhotplugd: %w", v.ctx.Err())
	case errors.Is(v.lines.Err(), bufio.ErrTooLong):
		return m, v.unreadable(v.lines.Err())
	default:
		v.lost = true
		return m, Errorf(ErrUnavailable, "gpuhotplugd went away before it answered (%w): see `systemctl status gpuhotplugd`",
			cmp.Or(v.writeErr, v.lines.Err(), io.EOF))
	}
	if err := v.decode(v.lines.Bytes(), &m); err != nil || m.Error == nil {
		return m, err
	}
	return m, &Error{Kind: cmp.Or(m.Error.Data.Kind, ErrInternal), Message: m.Error.Message, Processes: m.Error.Data.Processes}
}

func (v *conversation) decode(value []byte, dst any) error {
	if err := json.Unmarshal(value, dst); err != nil {
		return v.unreadable(err)
	}
	return nil
}

func (v *conversation) unreadable(cause error) error {
	return Errorf(ErrInternal, "cannot read the answer from %s (%w): check that it is gpuhotplugd's socket", v.socket, cause)
}
