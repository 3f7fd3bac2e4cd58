package quota

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
)

// objectCache has this node's objects, from the watch and from the answers to our own writes.
type objectCache struct {
	mu sync.Mutex
	// objects is nil until they have been listed, and while the cluster does not serve them.
	objects map[types.UID]*cachedObject
	// deleted has the times of recent deletes, so that a late event or answer does not bring an object back.
	deleted map[types.UID]time.Time
	// failure is why the last list failed, and failedAt is when.
	failure  error
	failedAt time.Time
	// answered is broadcast after each list.
	answered async.Signal
	// relist asks for a list now, without the back-off.
	relist chan struct{}
}

func newObjectCache() objectCache {
	return objectCache{deleted: map[types.UID]time.Time{}, relist: make(chan struct{}, 1)}
}

type cachedObject struct {
	*gpuattachment.GPUAttachment
	// used says that the object has stood for a GPU since the daemon started.
	used bool
}

// await reports whether the cluster serves the objects. If that is not known, it finds out.
func (c *objectCache) await(ctx context.Context) (on bool, err error) {
	answered := c.answered.Next()
	if on, failedAt, failure := c.state(); on || isNotInstalled(failure) && time.Since(failedAt) < requestProbe {
		return on, nil
	} else if failure != nil { // otherwise the first list is on its way
		async.Notify(c.relist)
	}
	select {
	case <-answered:
	case <-ctx.Done():
		return false, api.Errorf(api.ErrUnavailable, "the API server has not listed the GPUAttachments in time: retry")
	}
	if on, _, err = c.state(); on || isNotInstalled(err) {
		return on, nil
	}
	return false, err
}

func (c *objectCache) state() (on bool, failedAt time.Time, failure error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.objects != nil, c.failedAt, c.failure
}

func (c *objectCache) fail(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.failure, c.failedAt = err, time.Now(); isNotInstalled(err) {
		c.objects = nil
	}
	c.answered.Broadcast()
}

// replace can lose an object that was created during the list. The watch then reports it.
func (c *objectCache) replace(list []gpuattachment.GPUAttachment) {
	c.mu.Lock()
	defer c.mu.Unlock()
	known := c.objects
	c.objects, c.failure = map[types.UID]*cachedObject{}, nil
	for _, o := range list {
		if old := known[o.UID]; old != nil {
			c.objects[o.UID] = old
		}
		c.storeLocked(&o)
	}
	c.answered.Broadcast()
}

func (c *objectCache) store(o *gpuattachment.GPUAttachment) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.storeLocked(o)
}

// storeLocked keeps the newer version, because the watch can lag behind the answers to our writes.
func (c *objectCache) storeLocked(o *gpuattachment.GPUAttachment) {
	if _, deleted := c.deleted[o.UID]; deleted {
		return
	}
	o.ManagedFields = nil // they are most of the object, and an update without them leaves them as they are
	if known := c.objects[o.UID]; known == nil && c.objects != nil {
		c.objects[o.UID] = &cachedObject{GPUAttachment: o}
	} else if known != nil {
		if order, _ := resourceversion.CompareResourceVersion(o.ResourceVersion, known.ResourceVersion); order >= 0 {
			known.GPUAttachment = o
		}
	}
}

func (c *objectCache) forget(o *gpuattachment.GPUAttachment) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.objects, o.UID)
	maps.DeleteFunc(c.deleted, func(_ types.UID, at time.Time) bool { return time.Since(at) > time.Minute })
	c.deleted[o.UID] = time.Now()
}

// edit calls change if the object is still in the cache.
func (c *objectCache) edit(o *gpuattachment.GPUAttachment, change func(*cachedObject)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if known := c.objects[o.UID]; known != nil {
		change(known)
	}
}

// in returns a namespace's objects, in a stable order. The caller must not change them.
func (c *objectCache) in(namespace string) (list []*gpuattachment.GPUAttachment) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, o := range c.objects {
		if o.Namespace == namespace {
			list = append(list, o.GPUAttachment)
		}
	}
	slices.SortFunc(list, func(a, b *gpuattachment.GPUAttachment) int { return cmp.Compare(a.Name, b.Name) })
	return list
}

func (c *objectCache) namespaces() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	names := map[string]bool{}
	for _, o := range c.objects {
		names[o.Namespace] = true
	}
	return slices.Collect(maps.Keys(names))
}
