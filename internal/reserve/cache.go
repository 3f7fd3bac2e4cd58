package reserve

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

var errNotListed = api.Errorf(api.ErrUnavailable, "the API server has not listed the slave pods yet: retry")

// slaveCache holds this node's slave pods, as the watch last reported them.
type slaveCache struct {
	mu     sync.Mutex
	slaves map[string]Slave
	// broken says why slaves may be out of date.
	broken error
	// changed is closed and replaced on every change.
	changed chan struct{}
}

func (c *slaveCache) read() (slaves map[string]Slave, changed <-chan struct{}, broken error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.slaves, c.changed, c.broken
}

// write edits a copy of the map, so that readers need no lock. edit gets and returns the reason why the map may be out of date.
func (c *slaveCache) write(edit func(slaves map[string]Slave, broken error) error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	slaves := map[string]Slave{}
	maps.Copy(slaves, c.slaves)
	broken := edit(slaves, c.broken)
	if maps.Equal(slaves, c.slaves) && broken == nil && c.broken == nil {
		return
	}
	c.slaves, c.broken = slaves, broken
	close(c.changed)
	c.changed = make(chan struct{})
}

// Slaves returns this node's slave pods by name, without calling the API server. Do not change the map.
// It waits for the first list, and fails while the watch is broken.
func (p *Pool) Slaves(ctx context.Context) (map[string]Slave, error) {
	for {
		slaves, changed, err := p.cache.read()
		if err == nil {
			return slaves, nil
		}
		if err != errNotListed { //nolint:errorlint // only this exact value means that the first list is pending
			return nil, err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, err
		}
	}
}

// CachedSlaves is like [Pool.Slaves], but fails instead of waiting for the first list.
func (p *Pool) CachedSlaves() (map[string]Slave, error) {
	slaves, _, err := p.cache.read()
	if err != nil {
		return nil, err
	}
	return slaves, nil
}

// Changed returns a channel that is closed when the result of Slaves next changes.
func (p *Pool) Changed() <-chan struct{} {
	_, changed, _ := p.cache.read()
	return changed
}

// Run watches the slave pods until ctx ends.
func (p *Pool) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { p.dra.Run(ctx) })
	tasks.Go(func() { p.verifySlaves(ctx) })
	tasks.Go(func() { p.runKubeletRetries(ctx) })
	kube.Follow(ctx, p.cluster, kube.Collection[corev1.Pod]{
		Kind: "Pod", Path: slavesPath, Select: kube.SelectByNodeLabel,
		Listed: func(pods []corev1.Pod) {
			p.cache.replace(slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return p.ignores(&pod) }))
		},
		Changed: func(pod *corev1.Pod, gone bool) { p.cache.update(pod, gone || p.ignores(pod)) },
		Broken:  p.cache.setBroken,
		Resumed: func() { p.cache.setBroken(nil) },
	})
}

// ignores reports whether a pod that the label selector matches stays out of the cache.
func (p *Pool) ignores(pod *corev1.Pod) bool {
	// Only a finalizer keeps a pod that is deleted and has finished, and such a pod reserves nothing.
	if pod.DeletionTimestamp != nil && finished(pod) {
		return true
	}
	// A long node name is shortened in the label, so the admission policy cannot keep such nodes' labels apart.
	return isForeign(pod, p.cluster.NodeName())
}

func (c *slaveCache) replace(pods []corev1.Pod) {
	c.write(func(slaves map[string]Slave, _ error) error {
		known := maps.Clone(slaves)
		clear(slaves)
		for _, pod := range pods {
			slaves[pod.Name] = describe(&pod, known[pod.Name], time.Now())
		}
		return nil
	})
}

func (c *slaveCache) update(pod *corev1.Pod, gone bool) {
	c.write(func(slaves map[string]Slave, broken error) error {
		if gone {
			delete(slaves, pod.Name)
		} else {
			slaves[pod.Name] = describe(pod, slaves[pod.Name], time.Now())
		}
		return broken
	})
}

// end records that a pod no longer reserves its GPUs, although its own status does not say so.
func (c *slaveCache) end(name, reason string) {
	c.write(func(slaves map[string]Slave, broken error) error {
		if s, cached := slaves[name]; cached {
			s.Ended = reason
			slaves[name] = s
		}
		return broken
	})
}

func (c *slaveCache) setBroken(err error) {
	c.write(func(map[string]Slave, error) error { return err })
}
