package quota

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
)

const (
	// syncDelay lets the changes of one request share a write, which then does not compete with the request.
	syncDelay = 100 * time.Millisecond
	// syncRetry is the pause after a failed update or delete.
	syncRetry = 5 * time.Second
	// startupTime is how long after the daemon's start an object is kept for a request that may come back.
	startupTime = 5 * time.Second
)

// Run keeps the objects up to date until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { c.watch(ctx) })
	tasks.Go(func() {
		defer c.queue.ShutDown()
		for changed := c.deps.Ledger.Changed(); ctx.Err() == nil; {
			select {
			case <-ctx.Done():
			case <-changed:
				async.Sleep(ctx, syncDelay)
				changed = c.deps.Ledger.Changed()
				c.enqueueAll()
			}
		}
	})
	for {
		namespace, shutDown := c.queue.Get()
		if shutDown {
			return
		}
		tasks.Go(func() { // a webhook that hangs in one namespace must not hold up the others
			defer c.queue.Done(namespace)
			if err := c.sync(ctx, namespace); err != nil && ctx.Err() == nil {
				c.deps.Log.Debug("GPUAttachments are out of date", "namespace", namespace, "error", err) // doctor reports it
				c.queue.AddAfter(namespace, wait.Jitter(syncRetry, 1))
			}
		})
	}
}

func (c *Controller) enqueueAll() {
	all := c.deps.Ledger.View().Attachments
	namespaces := c.objects.namespaces()
	for _, a := range all {
		namespaces = append(namespaces, a.Target.Namespace)
	}
	c.locked(func() {
		maps.DeleteFunc(c.counted, func(id string, _ bool) bool { return !all.Has(ledger.Attachment{ID: id}) })
		namespaces = slices.AppendSeq(namespaces, maps.Keys(c.repairs))
	})
	for _, namespace := range namespaces {
		c.queue.Add(namespace)
	}
}

// plan matches a namespace's GPUs with its objects, and records that each matched object is in use and each matched GPU is counted.
func (c *Controller) plan(namespace string) (gpus []gpu, surplus []*gpuattachment.GPUAttachment) {
	c.mu.Lock() // a request ends only after its attachments are in the ledger, so both are read under the lock
	defer c.mu.Unlock()
	gpus, surplus = match(wanted(namespace, c.deps.Ledger.View().Attachments, c.requests, c.deps.Uptime()), c.objects.in(namespace))
	for _, g := range gpus {
		if g.object != nil {
			c.objects.edit(g.object, func(o *cachedObject) { o.used = true })
		}
		if g.status.ID != "" && (g.object != nil || g.request != nil) {
			c.counted[g.status.ID] = true
		}
	}
	return gpus, surplus
}

// sync makes a namespace's objects match the ledger. It creates none for a request, since only [Controller.Acquire] may do that.
func (c *Controller) sync(ctx context.Context, namespace string) (err error) {
	if !c.HasSynced() {
		return nil
	}
	unlock, err := c.locks.Lock(ctx, namespace)
	if err != nil {
		return err
	}
	defer unlock()
	gpus, surplus := c.plan(namespace)
	c.createMissing(ctx, namespace, attachmentsWithoutObjects(gpus))
	for _, o := range surplus {
		if c.mayStillBeNeeded(o) {
			c.queue.AddAfter(namespace, time.Second)
		} else if o.DeletionTimestamp == nil {
			err = errors.Join(err, c.delete(ctx, o))
		}
	}
	for _, g := range gpus {
		if g.object != nil && !g.isCurrent() {
			_, failure := c.write(ctx, namespace, g)
			err = errors.Join(err, failure)
		}
	}
	return err
}

// mayStillBeNeeded reports whether an object from before the daemon's start could be that of a request that is about to
// reconnect, or of a GPU that a new ledger has not adopted yet.
func (c *Controller) mayStillBeNeeded(o *gpuattachment.GPUAttachment) bool {
	var used bool
	c.objects.edit(o, func(cached *cachedObject) { used = cached.used })
	return !used && (time.Since(c.started) < startupTime || c.deps.Ledger.View().Rebuilding)
}

// Uncounted returns how many of the node's attachments lack an object. on is false while the cluster does not serve the objects.
func (c *Controller) Uncounted(ctx context.Context) (n int, on bool, err error) {
	if on, err = c.objects.await(ctx); !on {
		return 0, false, err
	}
	for _, list := range c.deps.Ledger.View().Attachments.GroupBy(func(a ledger.Attachment) string { return a.Target.Namespace }) {
		gpus, _ := c.plan(list[0].Target.Namespace)
		n += len(attachmentsWithoutObjects(gpus))
	}
	return n, true, nil
}
