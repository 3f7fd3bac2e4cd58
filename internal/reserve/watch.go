package reserve

import (
	"context"
	"maps"
	"math/rand/v2"
	"net/url"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

const (
	firstRetry = 100 * time.Millisecond
	lastRetry  = 2 * time.Second
	// watchSeconds is the least time after which the server is asked to end a watch, so that a dead one is noticed.
	watchSeconds = 300
	// watchSlack is how much longer we wait for that. A proxy can keep a watch open after the server behind it has gone.
	watchSlack = 30 * time.Second
)

var errNotListed = api.Errorf(api.ErrUnavailable, "the API server has not listed the slave pods yet: retry")

// view is this node's slave pods, as far as the watch has told.
type view struct {
	mu     sync.Mutex
	slaves map[string]Slave
	// broken says why slaves may be out of date.
	broken error
	// changed is closed and replaced on every change.
	changed chan struct{}
}

func (v *view) read() (slaves map[string]Slave, changed <-chan struct{}, broken error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.slaves, v.changed, v.broken
}

// write edits a copy, so that readers need no lock.
func (v *view) write(broken error, edit func(map[string]Slave)) {
	v.mu.Lock()
	defer v.mu.Unlock()
	slaves := map[string]Slave{}
	maps.Copy(slaves, v.slaves)
	edit(slaves)
	if maps.Equal(slaves, v.slaves) && broken == nil && v.broken == nil {
		return
	}
	v.slaves, v.broken = slaves, broken
	close(v.changed)
	v.changed = make(chan struct{})
}

// Slaves returns this node's slave pods by name, without calling the API server. Do not change the map.
// It fails while they cannot be watched.
func (p *Pool) Slaves(ctx context.Context) (map[string]Slave, error) {
	for {
		slaves, changed, err := p.view.read()
		if err == nil {
			return slaves, nil
		}
		if err != errNotListed { //nolint:errorlint // the very value: the first list is still on its way
			return nil, err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, err
		}
	}
}

// Changed returns a channel that is closed when Slaves next has something new.
func (p *Pool) Changed() <-chan struct{} {
	_, changed, _ := p.view.read()
	return changed
}

// Run watches the slave pods until ctx ends.
func (p *Pool) Run(ctx context.Context) {
	for delay := firstRetry; ; delay = min(2*delay, lastRetry) {
		start := time.Now()
		err := p.follow(ctx)
		p.view.write(err, func(map[string]Slave) {})
		if time.Since(start) > lastRetry {
			delay = firstRetry
		}
		if !sleep(ctx, delay/2+rand.N(delay/2)) { // spreads a fleet's return after an outage
			return
		}
	}
}

// follow lists the slave pods and then watches them, until that fails.
func (p *Pool) follow(ctx context.Context) error {
	client, node, err := p.cluster.Connect(ctx)
	if err != nil {
		return err
	}
	query := url.Values{"labelSelector": {nodeKey + "=" + labelValue(node)}}
	// With no resourceVersion the list is current. A stale one would make a new slave pod look deleted.
	var list corev1.PodList
	if err := client.Get(ctx, slavesPath+"?"+query.Encode(), &list); err != nil || list.Kind != "PodList" {
		return kube.Unexpected(err) // any JSON decodes as an empty list, which would read as "all were deleted"
	}
	p.view.write(nil, func(slaves map[string]Slave) {
		known := maps.Clone(slaves)
		clear(slaves)
		for _, pod := range list.Items {
			slaves[pod.Name] = describe(&pod, known[pod.Name], time.Now())
		}
	})

	query.Set("watch", "true")
	query.Set("allowWatchBookmarks", "true")
	for version := list.ResourceVersion; ; {
		query.Set("resourceVersion", version)
		seconds := watchSeconds + rand.N(watchSeconds)
		query.Set("timeoutSeconds", strconv.Itoa(seconds))
		start := time.Now()
		bounded, cancel := context.WithTimeout(ctx, time.Duration(seconds)*time.Second+watchSlack)
		err := kube.Watch(bounded, client, slavesPath+"?"+query.Encode(), func(event watch.EventType, pod *corev1.Pod) {
			version = pod.ResourceVersion
			p.view.write(nil, func(slaves map[string]Slave) {
				if event == watch.Deleted {
					delete(slaves, pod.Name)
				} else if event != watch.Bookmark {
					slaves[pod.Name] = describe(pod, slaves[pod.Name], time.Now())
				}
			})
		})
		cancel()
		if err == nil && time.Since(start) < watchSeconds*time.Second {
			err = api.Errorf(api.ErrUnavailable, "the API server ended the watch of slave pods: retry")
		}
		if err != nil {
			return kube.Unexpected(err)
		}
	}
}
