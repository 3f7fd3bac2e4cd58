package quota

import (
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/expiry"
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
	// reclaimAfter is how long a quota must stay full before a GPU that has lost its object is taken back.
	reclaimAfter = 5 * time.Second
)

// repair is the state of the attempts to create a namespace's missing objects. It is under the namespace's lock.
type repair struct {
	backoff wait.Backoff
	next    time.Time
	// fullSince is zero unless other objects fill the quota.
	fullSince time.Time
}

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

// plan matches a namespace's GPUs with its objects, and remembers which of both have had a match.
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
	if on, _, _ := c.objects.state(); !on {
		return nil
	}
	unlock, err := c.locks.Lock(ctx, namespace)
	if err != nil {
		return err
	}
	defer unlock()
	gpus, surplus := c.plan(namespace)
	c.createMissing(ctx, namespace, slices.DeleteFunc(slices.Clone(gpus), func(g gpu) bool { return g.object != nil || g.request != nil }))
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

// createMissing gives objects to attachments that are older than the CRD, or whose objects were deleted.
func (c *Controller) createMissing(ctx context.Context, namespace string, missing []gpu) {
	var r *repair
	c.locked(func() {
		if r = c.repairs[namespace]; len(missing) == 0 {
			delete(c.repairs, namespace)
		} else if r == nil {
			r = &repair{backoff: wait.Backoff{Duration: 20 * time.Millisecond, Factor: 1.5, Jitter: .2, Steps: math.MaxInt, Cap: 15 * time.Second}}
			c.repairs[namespace] = r
		}
	})
	if len(missing) == 0 {
		return
	}
	defer func() { c.queue.AddAfter(namespace, time.Until(r.next)) }()
	if time.Now().Before(r.next) {
		return
	}
	r.next = time.Now().Add(r.backoff.Step())
	// The GPUs that could be taken back go first.
	missing, lost := c.splitLost(ctx, namespace, missing)
	for i, g := range slices.Concat(lost, missing) {
		_, err := c.write(ctx, namespace, g)
		if asExceeded(err) != nil && i < len(lost) {
			c.reclaimIfFull(ctx, namespace, g, r)
		}
		if err != nil {
			c.deps.Log.Debug("an attachment has no GPUAttachment yet", "id", g.status.ID, "error", err) // doctor reports it
			return
		}
	}
	r.fullSince = time.Time{}
}

// splitLost separates the GPUs whose objects somebody may have deleted to get past the quota. The other GPUs never had one,
// and stay attached even if the quota has no room for them.
func (c *Controller) splitLost(ctx context.Context, namespace string, gpus []gpu) (older, lost []gpu) {
	for _, g := range gpus {
		var wasCounted bool
		c.locked(func() { wasCounted = c.counted[g.status.ID] })
		if !wasCounted { // its pod may have been deleted while the daemon was down
			uid, err := c.livePod(ctx, namespace, g)
			wasCounted = uid == "" && err == nil
		}
		if wasCounted {
			lost = append(lost, g)
		} else {
			older = append(older, g)
		}
	}
	return older, lost
}

// reclaimIfFull takes a GPU back if another GPU has got its room in the quota. The admission's refusal is no proof of that.
func (c *Controller) reclaimIfFull(ctx context.Context, namespace string, g gpu, r *repair) {
	quotas, quotasErr := c.quotas(ctx, namespace)
	settled, countErr := c.countSettled(ctx, namespace)
	full := slices.IndexFunc(quotas, func(q corev1.ResourceQuota) bool {
		hard := q.Status.Hard[gpuattachment.QuotaKey]
		return hard.CmpInt64(int64(settled)) <= 0
	})
	switch {
	case quotasErr != nil || countErr != nil || full < 0:
		r.fullSince = time.Time{}
		return
	case r.fullSince.IsZero():
		r.fullSince, r.next = time.Now(), time.Now().Add(reclaimAfter)
		return
	}
	var revoked ledger.Attachments
	c.deps.Ledger.Update(func(s *ledger.State) {
		for _, gang := range s.Attachments.Where(ledger.Attachment.OwnsGPU).ByGang() {
			if gang = gang.Where(func(a ledger.Attachment) bool { return a.Revocation.OnBusy != ledger.Kill }); gang.Has(ledger.Attachment{ID: g.status.ID}) {
				revoked = s.Revoke(gang, ledger.Revocation{Reason: ledger.OverQuota, OnBusy: ledger.Kill, Grace: api.Duration(expiry.Grace)}, c.deps.Uptime())
			}
		}
	})
	if len(revoked) > 0 {
		c.deps.Events.Warning(revoked[0].Target, "GPUOverQuota", "the GPUAttachment of %v was deleted, and ResourceQuota %s has no room for a new one: "+
			"it is taken back, and processes that hold it are ended", revoked, quotas[full].Name)
	}
}

// Uncounted returns how many of the node's attachments lack an object. on is false while the cluster does not serve the objects.
func (c *Controller) Uncounted(ctx context.Context) (n int, on bool, err error) {
	if on, err = c.objects.await(ctx); !on {
		return 0, false, err
	}
	for _, list := range c.deps.Ledger.View().Attachments.GroupBy(func(a ledger.Attachment) string { return a.Target.Namespace }) {
		gpus, _ := c.plan(list[0].Target.Namespace)
		n += len(slices.DeleteFunc(gpus, func(g gpu) bool { return g.object != nil || g.request != nil }))
	}
	return n, true, nil
}
