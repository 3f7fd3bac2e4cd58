package api

import (
	"context"
	"errors"
	"time"
)

const (
	firstPause   = 50 * time.Millisecond
	longestPause = 2 * time.Second
)

// WithRetry returns a client that rides out a restart of the daemon, or an outage of what the daemon needs.
// A call that fails with [ErrUnavailable] reconnects and is repeated until patience has passed since its
// first failure, or its context ends. Every attempt has the same request ID, so a change happens once.
func (c *Client) WithRetry(patience time.Duration) *Client {
	patient := *c
	patient.patience = patience
	return &patient
}

// persist returns the error of the last attempt, and the context's too if that has ended.
func (c *Client) persist(ctx context.Context, attempt func() error) error {
	err := attempt()
	giveUp := time.Now().Add(c.patience)
	for pause := firstPause; err != nil && AsError(err).Kind == ErrUnavailable && time.Now().Before(giveUp); pause = min(2*pause, longestPause) {
		select {
		case <-time.After(min(pause, time.Until(giveUp))):
			err = attempt()
		case <-ctx.Done():
			if errors.Is(err, ctx.Err()) {
				return err
			}
			return Errorf(ErrUnavailable, "stopped retrying (%w): %w", ctx.Err(), err)
		}
	}
	return err
}
