package quota

import (
	"context"
	"math"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/expiry"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
)

// reclaimAfter is how long a quota must stay full before a GPU that has lost its object is taken back.
const reclaimAfter = 5 * time.Second

// repair is the state of the attempts to create a namespace's missing objects. It is under the namespace's lock.
type repair struct {
	backoff wait.Backoff
	next    time.Time
	// fullSince is zero unless other objects fill the quota.
	fullSince time.Time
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
	older, deleted := c.splitDeleted(ctx, namespace, missing)
	for i, g := range slices.Concat(deleted, older) {
		_, err := c.write(ctx, namespace, g)
		if asExceeded(err) != nil && i < len(deleted) {
			c.reclaimIfFull(ctx, namespace, deleted[i:], r)
		}
		if err != nil {
			c.deps.Log.Debug("an attachment has no GPUAttachment yet", "id", g.status.ID, "error", err) // doctor reports it
			return
		}
	}
	r.fullSince = time.Time{}
}

// splitDeleted separates the GPUs whose objects were deleted, perhaps to get past the quota. The older GPUs never had one,
// and stay attached even if the quota has no room for them.
func (c *Controller) splitDeleted(ctx context.Context, namespace string, gpus []gpu) (older, deleted []gpu) {
	for _, g := range gpus {
		var wasCounted, known bool
		c.locked(func() { wasCounted, known = c.counted[g.status.ID] })
		// A tenant can remove an object only by deleting its pod. That tells the two apart after a restart of the daemon.
		if !known {
			if uid, err := c.livePod(ctx, namespace, g); err == nil {
				wasCounted = uid == ""
				c.locked(func() { c.counted[g.status.ID] = wasCounted })
			}
		}
		if wasCounted {
			deleted = append(deleted, g)
		} else {
			older = append(older, g)
		}
	}
	return older, deleted
}

// reclaimIfFull takes GPUs back if others have got their room in the quota. A refused create does not prove that,
// because the quota's status can still count objects that were deleted.
func (c *Controller) reclaimIfFull(ctx context.Context, namespace string, gpus []gpu, r *repair) {
	quotas, quotasErr := c.quotas(ctx, namespace)
	confirmed, countErr := c.countConfirmed(ctx, namespace)
	full := slices.IndexFunc(quotas, func(q corev1.ResourceQuota) bool {
		hard := q.Status.Hard[gpuattachment.QuotaKey]
		return hard.CmpInt64(int64(confirmed)) <= 0
	})
	switch {
	case quotasErr != nil || countErr != nil || full < 0:
		r.fullSince = time.Time{}
		return
	case r.fullSince.IsZero():
		r.fullSince, r.next = time.Now(), time.Now().Add(reclaimAfter)
		return
	}
	for _, g := range gpus {
		c.reclaim(g.status.ID, quotas[full].Name)
	}
}

// reclaim takes back an attachment and the rest of its gang, unless its holders are being ended already.
func (c *Controller) reclaim(id, quota string) {
	var revoked ledger.Attachments
	c.deps.Ledger.Update(func(s *ledger.State) {
		for _, gang := range s.Attachments.Where(func(a ledger.Attachment) bool { return a.OwnsGPU() && a.Revocation.OnBusy != ledger.Kill }).ByGang() {
			if gang.Has(ledger.Attachment{ID: id}) {
				revoked = s.Revoke(gang, ledger.Revocation{Reason: ledger.OverQuota, OnBusy: ledger.Kill, Grace: api.Duration(expiry.Grace)}, c.deps.Uptime())
			}
		}
	})
	if len(revoked) > 0 {
		c.deps.Events.Warning(revoked[0].Target, "GPUOverQuota", "%v has no GPUAttachment, and ResourceQuota %s has no room for one: "+
			"it is taken back, and processes that hold it are ended", revoked, quota)
	}
}
