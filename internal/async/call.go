package async

import (
	"context"
	"errors"
	"time"
)

// Call runs a function that takes no context, and stops waiting for it when ctx ends. The function then goes on in the background.
func Call[T any](ctx context.Context, function func() (T, error)) (T, error) {
	var value, zero T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = function()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return zero, ctx.Err()
	}
}

// ErrDeadline says that [UntilDeadline] has stopped waiting.
var ErrDeadline = errors.New("the deadline has passed")

// UntilDeadline is like [Call], but keeps waiting if ctx is cancelled. So the function does not outlive a caller that a shutdown waits for.
func UntilDeadline(ctx context.Context, function func() error) error {
	deadline, limited := ctx.Deadline()
	if !limited {
		return function()
	}
	done := make(chan error, 1)
	go func() { done <- function() }()
	select {
	case err := <-done:
		return err
	case <-time.After(time.Until(deadline)):
		return ErrDeadline
	}
}
