package api

import (
	"context"
	"errors"
	"time"
)

const (
	firstPause = 50 * time.Millisecond
	// longestPause is well below the time for which a restarted daemon keeps a place in its queue.
	longestPause = 500 * time.Millisecond
)

// WithRetry returns a client that rides out a restart of the daemon, or an outage of what the daemon needs.
// A call that fails with [ErrUnavailable] reconnects and is repeated until patience has passed since its
// first failure, or its context ends. Every attempt has the same request ID, so a change happens once.
func (c *Client) WithRetry(patience time.Duration) *Client {
	patient := *c
	patient.patience = patience
	return &patient
}

// persist repeats attempt while it fails with [ErrUnavailable], for as long as the client's patience lasts.
func (c *Client) persist(ctx context.Context, attempt func() error) error {
	return c.persistUntil(ctx, new(time.Time), attempt)
}

// persistUntil also goes on until a time that attempt may set.
// It returns the error of the last attempt, and the context's too if that has ended.
func (c *Client) persistUntil(ctx context.Context, until *time.Time, attempt func() error) error {
	err := attempt()
	patientUntil := time.Now().Add(c.patience)
	for pause := firstPause; err != nil && AsError(err).Kind == ErrUnavailable; pause = min(2*pause, longestPause) {
		left := max(time.Until(patientUntil), time.Until(*until))
		if left <= 0 || ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			break
		}
		if report := progressOf(ctx); report != nil {
			report("retrying: " + err.Error())
		}
		select {
		case <-time.After(min(pause, left)):
			err = attempt()
		case <-ctx.Done():
			return Errorf(ErrUnavailable, "stopped retrying (%w): %w", ctx.Err(), err)
		}
	}
	return err
}

// waitOf returns how long a request may queue.
func waitOf(params any) time.Duration {
	switch req := params.(type) {
	case AttachRequest:
		return time.Duration(req.Wait)
	case ScaleRequest:
		return time.Duration(req.Wait)
	default:
		return 0
	}
}
