package allocate

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

// PollInterval is the time between two checks for free GPUs while requests wait. Nothing announces that an ordinary pod has freed one.
const PollInterval = 500 * time.Millisecond

// StoppedPodBackoff spaces out the questions to the API server about a pod that has no running container.
// Such a pod usually ends or restarts at once, but one that keeps crashing must not load the API server.
func StoppedPodBackoff() wait.Backoff {
	return wait.Backoff{Duration: PollInterval / 2, Factor: 1.5, Steps: math.MaxInt, Cap: 5 * time.Second}
}

// poller has the snapshot that all waiting requests share, since the kubelet must not be asked often.
type poller struct {
	flight singleflight.Group
	// last is never nil.
	last atomic.Pointer[pollResult]
}

type pollResult struct {
	node snapshot
	err  error
	// pods identifies the set of running containers. Of the slave pods it has only those of attachments, so that a failed attempt does not change it.
	pods    string
	stopped map[reserve.Allocation]stoppedPod

	at time.Time
	// outdated is closed when a slave pod changes.
	outdated <-chan struct{}
	// releasing has the attachments whose slave pods were being deleted. The kubelet lists such a pod for a moment longer
	// than the API server does. When it stops, the attachment leaves the ledger.
	releasing ledger.Attachments
}

// stoppedPod is what the API server last said of a pod that has a device and no running container.
type stoppedPod struct {
	finished bool
	next     time.Time
	backoff  wait.Backoff
}

func (p *poller) untilNext() time.Duration {
	if age := time.Since(p.last.Load().at); age < PollInterval {
		return PollInterval - age
	}
	return PollInterval
}

func (a *Allocator) releasing() ledger.Attachments {
	return a.deps.Ledger.View().Attachments.In(ledger.Releasing)
}

// isOutdated reports whether a slave pod has changed, or a release has ended, since a snapshot was begun.
func (a *Allocator) isOutdated(r *pollResult) bool {
	select {
	case <-r.outdated:
		return true
	default:
		return !r.releasing.All(a.releasing().Has)
	}
}

// poll returns a recent snapshot. It does not wait past the end of ctx, while the calls go on for the other requests.
func (a *Allocator) poll(ctx context.Context) *pollResult {
	last := a.poller.last.Load()
	if time.Since(last.at) < PollInterval && !a.isOutdated(last) {
		return last
	}
	done := a.poller.flight.DoChan("", func() (any, error) {
		next := a.refresh(context.WithoutCancel(ctx), last)
		next.at = time.Now()
		a.poller.last.Store(next)
		return nil, nil
	})
	select {
	case <-done:
		return a.poller.last.Load()
	case <-ctx.Done():
		return &pollResult{err: api.Errorf(api.ErrUnavailable, "the kubelet has not answered: %w", ctx.Err())}
	}
}

func (a *Allocator) refresh(ctx context.Context, last *pollResult) *pollResult {
	next := &pollResult{outdated: a.deps.Pool.Changed(), releasing: a.releasing(), stopped: map[reserve.Allocation]stoppedPod{}}
	if next.node, next.err = a.readDevices(ctx); next.err != nil {
		return next
	}
	running, err := a.deps.Pods.Runtime.Containers(ctx)
	if err != nil {
		return next // every listed pod then keeps its devices
	}
	attached := a.deps.Ledger.View().Attachments.In(ledger.Attached, ledger.Revoking, ledger.Releasing).SlavePods()
	next.pods = fmt.Sprint(next.node.allocatable, attached, without(slices.Sorted(maps.Keys(running)), func(id string) bool { return reserve.IsSlaveNamespace(running[id].Namespace) }))
	next.node.allocations = without(next.node.allocations, func(allocation reserve.Allocation) bool {
		if allocation.Slave() != "" || allocation.IsAmong(running) {
			return false
		}
		pod, known := last.stopped[allocation]
		if !known {
			pod.backoff = StoppedPodBackoff()
		}
		if err == nil && !time.Now().Before(pod.next) {
			var active reserve.Allocations
			active, err = a.deps.Pods.Active(ctx, reserve.Allocations{allocation})
			pod.finished, pod.next = len(active) == 0, time.Now().Add(pod.backoff.Step())
		}
		next.stopped[allocation] = pod
		return pod.finished
	})
	return next
}
