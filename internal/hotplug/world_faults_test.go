package hotplug

import (
	"context"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// The dependencies that can be down.
const (
	apiServer = "API server"
	kubelet   = "kubelet"
	runtime   = "runtime"
	driver    = "driver"
	kernel    = "kernel"
	procfs    = "pod's /proc"
	disk      = "disk"
	systemd   = "systemd" // needed to change a rule, and not to read one
	draDriver = "DRA driver"
	preparing = "DRA driver's preparing of claims" // can fail or be slow while the driver runs
)

type faultKind int

const (
	noFault faultKind = iota
	errorBefore
	errorAfter // the call has its effect, and its answer is lost
	crashBefore
	crashAfter
	interruption
)

// fault affects one call to a dependency.
type fault struct {
	kind faultKind
	// after is how many calls go by first.
	after int
	// interrupt happens just before the call, for the kind interruption.
	interrupt func()
}

// call is one call to a dependency, which takes as long as the dependency is slow. The promises are checked after each.
func (w *world) call(part string, effect func() error) error {
	return w.callWithin(context.Background(), part, effect)
}

// callWithin is call for a dependency that gives up when ctx ends.
func (w *world) callWithin(ctx context.Context, part string, effect func() error) error {
	w.mu.Lock()
	delay := w.slow[part]
	w.mu.Unlock()
	if delay > 0 {
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return api.Errorf(api.ErrUnavailable, "the %s has not answered: %w", part, ctx.Err())
		}
	}
	return w.callNow(part, effect)
}

// callNow is a call that is never slow. After a crash, every call fails without an effect until the daemon is restarted.
func (w *world) callNow(part string, effect func() error) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch part {
	case driver:
		w.driverCalls++
	case kubelet:
		w.kubeletCalls++
	}
	current := fault{}
	if w.fault.after--; w.fault.after == -1 {
		current, w.fault = w.fault, fault{}
	}
	switch current.kind {
	case crashBefore:
		w.crashed = true
	case interruption:
		w.interrupted = true
		w.mu.Unlock() // time may pass in it
		current.interrupt()
		w.mu.Lock()
	}
	w.expire()
	failure := api.Errorf(api.ErrUnavailable, "the %s is down", part)
	if current.kind == errorBefore || w.down[part] || w.crashed {
		return failure
	}
	err := effect()
	w.checkAlways()
	if w.crashed = current.kind == crashAfter; w.crashed || current.kind == errorAfter {
		return failure
	}
	return err
}

// noteLeftovers records that a cleanup has failed, after which files and mounts may stay. A crash is no excuse for that.
func (w *world) noteLeftovers(err error) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.leftovers = w.leftovers || err != nil && !w.crashed
	return err
}

// ask is a call with a result.
func ask[T any](w *world, part string, read func() T) (T, error) {
	return askWithin(context.Background(), w, part, read)
}

func askWithin[T any](ctx context.Context, w *world, part string, read func() T) (T, error) {
	var value, zero T
	if err := w.callWithin(ctx, part, func() error { value = read(); return nil }); err != nil {
		return zero, err
	}
	return value, nil
}
