package hotplug

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// queuePoll is the time between two looks for free GPUs while requests wait. Nothing announces that an ordinary pod has freed one.
const queuePoll = 500 * time.Millisecond

// market is the last look for free GPUs, which all waiters share: the kubelet must not be asked often.
type market struct {
	looking *semaphore.Weighted
	last    atomic.Pointer[poll]
	// stopped has the pods in the books that have no running container. It is under looking.
	stopped map[reserve.Allocation]doubt
}

type poll struct {
	stock stock
	err   error
	at    time.Time
	// outdated is closed when a slave pod changes.
	outdated <-chan struct{}
}

func (k *market) nextPoll() time.Duration {
	if last := k.last.Load(); last != nil && time.Since(last.at) < queuePoll {
		return queuePoll - time.Since(last.at)
	}
	return queuePoll
}

func (s *poll) fresh() bool {
	if s == nil || time.Since(s.at) >= queuePoll {
		return false
	}
	select {
	case <-s.outdated:
		return false
	default:
		return true
	}
}

func (m *Manager) pollStock(ctx context.Context) (stock, error) {
	if err := m.market.looking.Acquire(ctx, 1); err != nil {
		return stock{}, err
	}
	defer m.market.looking.Release(1)
	s := m.market.last.Load()
	if !s.fresh() {
		ctx := context.WithoutCancel(ctx) // others get the result
		s = &poll{outdated: m.parts.Pool.Changed()}
		if s.stock, s.err = m.takeStock(ctx); s.err == nil {
			s.stock.books = m.withoutStopped(ctx, s.stock.books)
		}
		s.at = time.Now()
		m.market.last.Store(s)
	}
	return s.stock, s.err
}

// withoutStopped is withoutFinished, but spares the API server the pods that have a running container.
func (m *Manager) withoutStopped(ctx context.Context, books reserve.Allocations) reserve.Allocations {
	containers, err := m.parts.Runtime.Containers(ctx)
	if err != nil {
		return books
	}
	running := slices.Collect(maps.Values(containers))
	runs := func(b reserve.Allocation) bool {
		return slices.ContainsFunc(running, func(t target.Target) bool { return t.Namespace == b.Namespace && t.Pod == b.Pod })
	}
	before := m.market.stopped
	m.market.stopped = map[reserve.Allocation]doubt{}
	return where(books, func(b reserve.Allocation) bool {
		if runs(b) {
			return true
		}
		d := before[b]
		if err == nil && d.due() {
			var kept reserve.Allocations
			kept, err = m.withoutFinished(ctx, reserve.Allocations{b})
			d.finished = len(kept) == 0
		}
		m.market.stopped[b] = d
		return !d.finished
	})
}

// doubtSpell is how long a pod without a running container is asked about at every look, and from then on how seldom.
// As a rule it is about to end or to restart, but one that keeps crashing must not load the API server.
const doubtSpell = 5 * time.Second

type doubt struct {
	since, asked time.Time
	finished     bool
}

// due reports whether it is time to ask again, and takes it that the caller does.
func (d *doubt) due() bool {
	if d.since.IsZero() {
		d.since = time.Now()
	}
	if time.Since(d.since) > doubtSpell && time.Since(d.asked) < doubtSpell {
		return false
	}
	d.asked = time.Now()
	return true
}
