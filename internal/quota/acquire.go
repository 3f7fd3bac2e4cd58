package quota

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

const (
	// contentionTime is how long a refused request is retried, if attaches in progress or recent deletes may be what fills the quota.
	contentionTime = 3 * time.Second
	// roomPoll is the time between two calls to the API server for a request that waits for room.
	roomPoll = 2 * time.Second
)

// failure is why a request has no objects.
type failure struct {
	err   error
	at    time.Time
	count int
}

// Acquire returns once all of a request's GPUs count against its namespace's quota, and otherwise leaves none of them counted.
// They count until [Controller.Release], and from then on for as long as the ledger has them.
// A request that waits may call it at any rate: it seldom calls the API server, and creates nothing until the quota shows room.
func (c *Controller) Acquire(ctx context.Context, req Request) (err error) {
	var last failure
	c.locked(func() { last = c.failures[req.ID] })
	if last.count == req.Count && time.Since(last.at) < roomPoll {
		return last.err
	}
	if _, exceeded := errors.AsType[*Exceeded](last.err); exceeded {
		err = c.DryRun(ctx, req.Target.Namespace, req.Count)
	}
	if err == nil {
		err = c.acquireOrRetry(ctx, req)
	}
	c.locked(func() {
		if delete(c.failures, req.ID); err != nil {
			c.failures[req.ID] = failure{err: err, at: time.Now(), count: req.Count}
		}
	})
	return err
}

// Release ends a request, whatever its outcome. It does not wait for the API server.
func (c *Controller) Release(id string) {
	c.locked(func() {
		delete(c.failures, id)
		if i := c.indexOf(id); i >= 0 {
			c.queue.AddAfter(c.requests[i].Target.Namespace, syncDelay)
			c.requests = slices.Delete(c.requests, i, i+1)
		}
	})
}

func (c *Controller) indexOf(id string) int {
	return slices.IndexFunc(c.requests, func(r Request) bool { return r.ID == id })
}

// acquireOrRetry lets exactly as many requests pass as fit. Quota admission alone would refuse too many: two requests can each get
// half of their objects, and an object is still charged for a moment after its GPU was returned.
func (c *Controller) acquireOrRetry(ctx context.Context, req Request) error {
	backoff := wait.Backoff{Duration: 30 * time.Millisecond, Factor: 1.5, Jitter: 3, Steps: math.MaxInt, Cap: 200 * time.Millisecond}
	for start := time.Now(); ; {
		missing, err := c.tryAcquire(ctx, req)
		if exceeded := asExceeded(err); exceeded != nil {
			var full bool
			// Another node deletes an object only some time after it has answered the detach.
			if full, err = c.explain(ctx, req.Target.Namespace, missing, exceeded); full && time.Since(start) > 2*syncDelay {
				return err
			}
		} else if !errors.Is(err, errChanged) {
			return explainFailure(err)
		}
		if time.Since(start) > contentionTime || !async.Sleep(ctx, backoff.Step()) {
			return err
		}
	}
}

// explain rewords quota admission's refusal of n objects. full says that they would not fit even if every attach in progress failed.
// It keeps the original message if no ResourceQuota explains it, since OpenShift also has quotas that are not in the namespace.
func (c *Controller) explain(ctx context.Context, namespace string, n int, refusal *Exceeded) (full bool, _ error) {
	quotas, quotasErr := c.quotas(ctx, namespace)
	confirmed, countErr := c.countConfirmed(ctx, namespace)
	if quotasErr != nil || countErr != nil {
		return false, refusal
	}
	certain := checkRoom(quotas, n, func(corev1.ResourceQuota) int { return confirmed })
	return certain != nil || len(quotas) == 0, cmp.Or(certain, checkRoom(quotas, n, charged), refusal)
}

func explainFailure(err error) error {
	switch {
	case err == nil, kube.IsNotServed(err), strings.Contains(err.Error(), "custom resource definition is terminating"):
		return nil // the CRD has just been deleted, which the watch will report
	case errors.Is(err, api.ErrDenied):
		return kube.WithSetupHint(api.Errorf(api.ErrDenied, "create a GPUAttachment: %w", err))
	}
	return api.Errorf(api.ErrUnavailable, "create a GPUAttachment: %w", err)
}

// tryAcquire returns how many objects it had to create. Those include the missing objects of the namespace's attachments,
// so that no request gets the room that an older GPU should take.
func (c *Controller) tryAcquire(ctx context.Context, req Request) (missing int, err error) {
	namespace := req.Target.Namespace
	if on, _, failure := c.objects.state(); !on && req.Polling && isNotInstalled(failure) {
		return 0, nil
	}
	if on, err := c.objects.await(ctx); !on {
		return 0, err
	}
	unlock, err := c.locks.Lock(ctx, namespace)
	if err != nil {
		return 0, err
	}
	defer unlock()
	c.locked(func() {
		if i := c.indexOf(req.ID); i >= 0 {
			c.requests[i] = req
		} else {
			c.requests = append(c.requests, req)
		}
	})
	defer c.queue.AddAfter(namespace, syncDelay)
	gpus, _ := c.plan(namespace)
	gpus = slices.DeleteFunc(gpus, func(g gpu) bool { return g.isOwned() || g.request != nil && g.request.ID != req.ID })

	written, errs := make([]*gpuattachment.GPUAttachment, len(gpus)), make([]error, len(gpus))
	var writing sync.WaitGroup
	for i, g := range gpus {
		if g.object == nil {
			missing++
		}
		if g.request != nil { // other nodes must see that the request may still fail
			g.status.State = api.StateReserving
		}
		writing.Go(func() { written[i], errs[i] = c.write(ctx, namespace, g) })
	}
	var quotas []corev1.ResourceQuota
	if missing > 0 {
		quotas, _ = c.quotas(ctx, namespace) // without them, the admission's word stands
	}
	writing.Wait()
	if err = cmp.Or(errs...); err == nil {
		err = c.recount(ctx, namespace, quotas, missing)
	}
	if err == nil {
		return missing, nil
	}
	c.Release(req.ID)
	for i, o := range written {
		if o != nil && gpus[i].request != nil {
			_ = c.delete(ctx, o) // the next sync deletes what is left
		}
	}
	return missing, err
}
