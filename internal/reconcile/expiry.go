package reconcile

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/expiry"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// warnAndReclaimIdle makes the observations that package expiry asks for, and carries out its decisions. It never freezes a pod.
// The end of a lease needs no observation, so that is in the step revoke.
func (r *Reconciler) warnAndReclaimIdle(_ context.Context, t target.Target) (result Result, _ error) {
	status, list := r.statusOf(t), r.attachments(t)
	leases, idle := map[string]expiry.LeaseTracker{}, map[string]expiry.IdleTracker{}
	for _, group := range list.Where(expiry.HasLease).GroupBy(func(a ledger.Attachment) string { return fmt.Sprint(a.Lease.Ends) }) {
		a, tracker := group[0], status.leases[group[0].ID]
		if now := r.deps.Uptime(); now < a.Lease.Ends && tracker.NextSearch(a, now) == 0 {
			tracker = r.warnOfLease(group, tracker)
		}
		leases[a.ID], result = tracker, result.Merge(requeueAfter(cmp.Or(tracker.NextSearch(a, r.deps.Uptime()), WaitPoll)))
	}
	for _, gang := range list.In(ledger.Attached).Where(func(a ledger.Attachment) bool { return a.Terms.Idle != 0 }).ByGang() {
		a, tracker := gang[0], status.idle[gang[0].ID]
		if tracker.NextSample(a.Terms, r.deps.Uptime()) == 0 {
			tracker = r.sample(gang, tracker)
		}
		idle[a.ID], result = tracker, result.Merge(requeueAfter(cmp.Or(tracker.NextSample(a.Terms, r.deps.Uptime()), WaitPoll)))
	}
	status.leases, status.idle = leases, idle
	return result, nil
}

func (r *Reconciler) warnOfLease(group ledger.Attachments, tracker expiry.LeaseTracker) expiry.LeaseTracker {
	plan, err := r.Observer.planSearch(group)
	var holders []api.Process
	if err == nil {
		holders, err = r.Observer.peekHolders(group, plan.queries)
	}
	lease, now := group[0].Lease, r.deps.Uptime()
	tracker, warn, unnamed := tracker.Observe(lease, now, filter(holders, CanSignal))
	if warn {
		summary := fmt.Sprintf("the lease of %v ends in %v, unless it is renewed", group, time.Duration(max(0, lease.Ends-now)).Round(time.Second))
		r.announce(group[0].Target, "GPULeaseEnding", expiry.Messages(summary, unnamed, err))
	}
	return tracker
}

func (r *Reconciler) announce(t target.Target, reason string, messages []string) {
	for _, message := range messages {
		r.deps.Events.Warning(t, reason, "%s", message)
	}
}

// sample checks once whether a GPU or a gang is in use, and warns or reclaims if that is due.
func (r *Reconciler) sample(gang ledger.Attachments, tracker expiry.IdleTracker) expiry.IdleTracker {
	t, terms, now := gang[0].Target, gang[0].Terms, r.deps.Uptime()
	queries := sampleQueries(gang)
	used := true
	if span, covered := tracker.SinceSample(now); covered {
		busy, err := r.Observer.isUsed(gang, queries, time.Now().Add(-span))
		if used = busy || err != nil; err != nil {
			r.deps.Log.Debug("a GPU whose use is not known counts as used", "target", t.String(), "error", err)
		}
	}
	tracker, action := tracker.Observe(terms, now, used)
	if action == expiry.Keep {
		return tracker
	}
	holders, err := r.Observer.peekHolders(gang, queries)
	if err != nil || len(holders) > 0 && terms.IdlePolicy != api.IdleCompute {
		tracker, _ = tracker.Observe(terms, now, true)
		return tracker
	}
	ref, _ := r.Observer.ref(t)
	idleFor := tracker.IdleFor(now).Round(time.Second)
	if why := expiry.Protected(terms, holders, ref.PID); why != "" {
		postponed, first := tracker.Postpone(now)
		if first {
			r.deps.Events.Warning(t, "GPUIdleButHeld", "%v has not computed for %v, but stays attached: %s, and idleness does not end such a process", gang, idleFor, why)
		}
		return postponed
	}
	if action == expiry.Warn {
		summary := fmt.Sprintf("%v has not computed for %v, and is taken back in %v unless it does", gang, idleFor, expiry.Notice(terms.Idle))
		r.announce(t, "GPUIdle", expiry.Messages(summary, holders, nil))
		return tracker
	}
	// OnBusy is Refuse and not Kill: IdleHolders is not stored, so after a crash any holder cancels the revocation.
	r.deps.Ledger.Update(func(s *ledger.State) {
		if len(s.Attachments.Unchanged(gang)) == len(gang) {
			s.Revoke(gang, ledger.Revocation{Reason: ledger.Idle, OnBusy: ledger.Refuse, Grace: api.Duration(expiry.Grace)}, now)
			s.Edit(gang, func(a *ledger.Attachment) { a.IdleHolders = expiry.PIDs(holders) })
		}
	})
	return expiry.IdleTracker{}
}
