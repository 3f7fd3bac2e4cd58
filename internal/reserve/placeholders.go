package reserve

import (
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
)

// A placeholder is a slave pod with one GPU and no target yet. It stands for a waiting request in the scheduler's own queue,
// where it gets a freed GPU ahead of pods of lower priority, or preempts them. The scheduler does not keep the order of our
// queue, so placeholders belong to no request: their GPUs count as free, and the request that is admitted next takes them over.

const (
	// cacheTimeout is how long the watch may take to report our own write.
	cacheTimeout = 2 * time.Second
	// schedulerBackoff is how long the scheduler puts a pod that it has refused once behind all others.
	schedulerBackoff = 2 * time.Second
)

// PlaceholderPool is what [Placeholders] needs of a [Pool].
type PlaceholderPool interface {
	SlaveCreator
	CachedSlaves() (map[string]Slave, error)
	Changed() <-chan struct{}
	Settings() string
	Allocations(context.Context) (Allocations, error)
	CreatePlaceholder(context.Context, Spec) (name string, err error)
	Relabel(ctx context.Context, slave string, spec Spec) error
	Release(ctx context.Context, slaves []string) (released []string, err error)
}

// Placeholders keeps the placeholders of a node, and uses them for reservations before it asks [DevicePlugin] or [DRA] for the rest.
type Placeholders struct {
	Pool PlaceholderPool

	// lock is held from reading the cache until the cache shows the resulting writes.
	lock async.Locks[struct{}]
	// deleting has the placeholders that are being deleted, until the kubelet has dropped them too.
	deleting atomic.Pointer[[]string]
	// created is when the last placeholder was created. After a failure, the next is not created before retryAt.
	created, retryAt time.Time
	retries          wait.Backoff
}

// List returns the placeholders, first those that have a GPU. While the slave pods are unknown there are none.
func (p *Placeholders) List() (list []Slave) {
	slaves, _ := p.Pool.CachedSlaves()
	for _, admitted := range []bool{true, false} {
		for _, name := range slices.Sorted(maps.Keys(slaves)) {
			if s := slaves[name]; s.Placeholder && s.Admitted == admitted {
				list = append(list, s)
			}
		}
	}
	return list
}

// Names returns the slave pods whose GPUs count as free: the placeholders, and those that are on their way out.
func (p *Placeholders) Names() (names []string) {
	for _, s := range p.List() {
		names = append(names, s.Name)
	}
	if deleting := p.deleting.Load(); deleting != nil {
		names = append(names, *deleting...)
	}
	return names
}

// canServe reports whether a slave pod can be relabelled for a spec. The fields that it compares are immutable in a pod.
func (p *Placeholders) canServe(s Slave, spec Spec) bool {
	return s.IsLive() && s.GPUs == 1 && s.Resource == string(spec.resource()) && s.Settings == p.Pool.Settings() &&
		s.DeviceClass == p.Pool.DeviceClass(spec) && s.PriorityClass == spec.priorityClass() && s.Grace >= spec.Grace+extraGrace
}

// pair gives each spec a slave pod that can serve it, and returns what is left of both.
func (p *Placeholders) pair(specs []Spec, slaves []Slave) (unmet []Spec, surplus []Slave) {
	surplus = slices.Clone(slaves)
	for _, spec := range specs {
		if i := slices.IndexFunc(surplus, func(s Slave) bool { return p.canServe(s, spec) }); i >= 0 {
			surplus = slices.Delete(surplus, i, i+1)
		} else {
			unmet = append(unmet, spec)
		}
	}
	return unmet, surplus
}

// Sync creates and deletes placeholders until each spec has one. It calls wanted under its lock, and does nothing if that returns false.
func (p *Placeholders) Sync(ctx context.Context, wanted func() ([]Spec, bool)) error {
	unlock, err := p.lock.Lock(ctx, struct{}{})
	if err != nil {
		return err
	}
	defer unlock()
	specs, known := wanted()
	if _, err := p.Pool.CachedSlaves(); err != nil || !known {
		return err
	}
	unmet, surplus := p.pair(specs, p.List())
	if slices.ContainsFunc(surplus, func(s Slave) bool { return s.Ended != "" }) { // the kubelet would refuse the next one too
		p.backOff()
	}
	if err := p.release(ctx, surplus); err != nil || time.Now().Before(p.retryAt) {
		return err
	}
	for _, spec := range unmet {
		name, err := p.Pool.CreatePlaceholder(ctx, spec)
		if p.created = time.Now(); err == nil {
			err = p.awaitCache(ctx, name, func(s Slave) bool { return s.Placeholder })
		}
		if err != nil {
			p.backOff()
			return err
		}
	}
	return nil
}

func (p *Placeholders) backOff() {
	const limit = time.Minute
	if time.Since(p.retryAt) > limit {
		p.retries = wait.Backoff{Duration: 500 * time.Millisecond, Factor: 2, Steps: math.MaxInt, Cap: limit}
	}
	p.retryAt = time.Now().Add(p.retries.Step())
}

// Keep makes placeholders of released slave pods, as far as the specs lack one with a GPU, and returns their names.
// The scheduler then never sees those GPUs as free. The caller deletes the other pods, so Keep returns only once
// the pending placeholders can win their GPUs: a pod that the scheduler is backing off from loses to any other.
func (p *Placeholders) Keep(ctx context.Context, names []string, specs []Spec) (kept []string) {
	if len(specs) == 0 || len(names) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, cacheTimeout+schedulerBackoff)
	defer cancel()
	unlock, err := p.lock.Lock(ctx, struct{}{})
	if err != nil {
		return nil
	}
	specs, _ = p.pair(specs, slices.DeleteFunc(p.List(), func(s Slave) bool { return !s.Admitted }))
	slaves, _ := p.Pool.CachedSlaves()
	var pause time.Duration
	for _, name := range names {
		slave := slaves[name]
		unmet, unsuitable := p.pair(specs, []Slave{slave})
		if slave.Placeholder || slave.Admitted && len(unsuitable) == 0 && p.relabel(ctx, name, Spec{}) == nil {
			kept, specs = append(kept, name), unmet
		} else if slave.IsLive() && slices.ContainsFunc(specs, func(c Spec) bool { return string(c.resource()) == slave.Resource && !c.Priority.Preempts }) {
			pause = schedulerBackoff
		}
	}
	if len(p.List()) >= len(specs) { // otherwise they are about to be created
		pause -= time.Since(p.created)
	}
	unlock()
	if pause > 0 {
		async.Sleep(ctx, pause)
	}
	return kept
}

// relabel gives a slave pod a target, or for the zero spec makes it a placeholder.
func (p *Placeholders) relabel(ctx context.Context, name string, spec Spec) error {
	if err := p.Pool.Relabel(ctx, name, spec); err != nil {
		return err
	}
	return p.awaitCache(ctx, name, func(s Slave) bool { return s.Name != "" && s.Placeholder == spec.isPlaceholder() })
}

func (p *Placeholders) awaitCache(ctx context.Context, name string, done func(Slave) bool) error {
	ctx, cancel := context.WithTimeout(ctx, cacheTimeout)
	defer cancel()
	for {
		changed := p.Pool.Changed()
		slaves, broken := p.Pool.CachedSlaves()
		if done(slaves[name]) {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return errors.Join(api.Errorf(api.ErrUnavailable, "the watch has not reported the change of slave pod %s: retry", name), broken)
		}
	}
}

func (p *Placeholders) release(ctx context.Context, list []Slave) (err error) {
	var names []string
	for _, s := range list {
		names = append(names, s.Name)
	}
	if len(names) > 0 {
		p.deleting.Store(&names)
		defer p.deleting.Store(nil)
		_, err = p.Pool.Release(ctx, names)
	}
	return err
}
