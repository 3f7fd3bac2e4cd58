package async

import (
	"context"
	"errors"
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

// UntilDeadline is like [Call], but stops waiting only at ctx's deadline. If ctx is cancelled, as when the daemon stops,
// it still waits for the function, so that the function is not left running.
func UntilDeadline(ctx context.Context, function func() error) error {
	deadline, limited := ctx.Deadline()
	if !limited {
		return function()
	}
	ctx, cancel := context.WithDeadline(context.WithoutCancel(ctx), deadline)
	defer cancel()
	outcome, timedOut := Call(ctx, func() (error, error) { return function(), nil })
	if timedOut != nil {
		return ErrDeadline
	}
	return outcome
}
