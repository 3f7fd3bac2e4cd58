package hotplug

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/allocate"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reconcile"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// This file serves the requests that programs make from inside a container. Such a request counts all of the container's
// hot-plugged GPUs, but changes only the GPUs that the container itself requested.

// ServePod returns once the container can open req.Count hot-plugged GPUs. The result has the attachments that it added.
// The caller must not overlap two calls for one container.
func (m *Manager) ServePod(ctx context.Context, req target.PodRequest) (result api.Result, _ error) {
	t, arrived := req.Target, m.deps.Uptime()
	bounded, cancel := context.WithTimeout(ctx, max(req.Wait, allocate.MinTimeout))
	defer cancel()
	for {
		added, err := m.attachForPod(ctx, req, arrived)
		if err != nil {
			return api.Result{}, err
		}
		result.Attachments, result.Warnings = append(result.Attachments, added.Attachments...), append(result.Warnings, added.Warnings...)
		// The container may not have got its earlier GPUs back yet after a restart, or after the loss of a slave pod.
		if attached := m.attachments().Of(t).In(ledger.Attached); len(attached) > len(added.Attachments) {
			_, err = m.deps.Reconciler.Grant(bounded, t, attached)
		}
		usable := m.attachments().Of(t).Where(func(a ledger.Attachment) bool { return a.Describe(m.deps.Uptime()).State == api.StateAttached })
		if err == nil && len(usable) >= req.Count {
			return result, nil
		} else if errors.Is(err, api.ErrUnsupported) { // only the container can change that
			return api.Result{}, err
		}
		if !async.Sleep(bounded, reconcile.WaitPoll) {
			return api.Result{}, cmp.Or(err, api.Errorf(api.ErrUnavailable, "the container's GPUs are still being restored: retry"))
		}
	}
}

// attachForPod attaches what the container lacks. If that is nothing, it does not need the API server.
func (m *Manager) attachForPod(ctx context.Context, req target.PodRequest, arrived ledger.Uptime) (api.Result, error) {
	t := req.Target
	if len(m.attachments().Of(t).In(ledger.Attached)) >= req.Count {
		return api.Result{}, nil
	}
	m.deps.Allocator.Prefetch(ctx)
	want, err := m.newRequest(ctx, request{id: podRequestID(t, m.attachments().Of(t).In(ledger.Attached))}, api.AttachRequest{
		Namespace: t.Namespace, Pod: t.Pod, PodUID: t.PodUID, Container: t.Container, Resource: req.Resource, Wait: api.Duration(req.Wait),
	})
	if err != nil {
		return api.Result{}, err
	}
	req.Terms.FromPod = true
	want.Arrived, want.Terms, want.Total = arrived, req.Terms, req.Count
	want.NamespaceLimit, want.PodLimit, want.Patience = req.NamespaceLimit, req.PodLimit, req.Patience
	want.Missing = func(all ledger.Attachments) int { return req.Count - len(counted(all, t, "")) }
	result, err := m.attachMissing(ctx, want)
	if len(result.Attachments) > 0 { // Asking for a total is idempotent without a receipt, and the ID will be used again.
		m.deps.Ledger.Update(func(s *ledger.State) { s.ForgetReceipt(want.ID) })
	}
	return result, err
}

// podRequestID stays the same until the container's GPUs change. So a program gets its place in the queue back after a
// restart of the daemon, and passes it on to the container's next program if it leaves.
func podRequestID(t target.Target, attached ledger.Attachments) string {
	hash := sha256.New()
	fmt.Fprint(hash, t.PodUID, t.Container)
	for _, a := range attached {
		fmt.Fprint(hash, a.ID)
	}
	return fmt.Sprintf("pod-%x", hash.Sum(nil)[:8])
}

// KeepForPod makes the container's GPUs stay while they are unused, for ttl from now, or for ever if that is 0.
// Unless maxTTL is 0, no GPU stays for longer than that after it was attached.
func (m *Manager) KeepForPod(t target.Target, ttl, maxTTL time.Duration) error {
	now := m.deps.Uptime()
	return m.deps.Ledger.Commit(func(s *ledger.State) error {
		s.Edit(s.Attachments.Of(t).In(ledger.Attached).Where(ledger.Attachment.IsFromPod), func(a *ledger.Attachment) {
			span, left := ttl, maxTTL-time.Since(a.AttachedAt)
			if maxTTL != 0 && (ttl == 0 || ttl > left) {
				span = max(time.Second, left)
			}
			// A new lease lasts at least a second, so granting one at the very end would let a loop outlast maxTTL.
			if a.Terms.Kept = true; maxTTL == 0 || left >= time.Second || a.Lease.Ends == 0 {
				a.Terms.TTL, a.Lease = api.Duration(span), ledger.NewLease(api.Duration(span), now)
			}
		})
		return nil
	})
}

// DetachForPod detaches the GPUs that the container asked for.
func (m *Manager) DetachForPod(ctx context.Context, t target.Target, force bool) (api.Result, error) {
	return m.detachSurplus(ctx, newInternalRequest(), t, func() (ledger.Attachments, error) {
		return m.attachments().Of(t).In(ledger.Attached, ledger.Revoking).Where(ledger.Attachment.IsFromPod).Except(ledger.Attachment.IsMoveSource), nil
	}, killGrace(force, new(api.Duration(defaultGrace))))
}

// releasable returns the container's GPUs that go back as soon as they are unused.
func (m *Manager) releasable(t target.Target) ledger.Attachments {
	return m.attachments().Of(t).In(ledger.Attached).Where(func(a ledger.Attachment) bool { return a.IsFromPod() && !a.Terms.Kept })
}

// ReleaseForPod detaches, without force, the GPUs that the container asked for and does not keep.
func (m *Manager) ReleaseForPod(ctx context.Context, t target.Target) (api.Result, error) {
	return m.detachSurplus(ctx, newInternalRequest(), t, func() (ledger.Attachments, error) { return m.releasable(t), nil }, nil)
}

// IsHeld samples whether a process holds one of the GPUs that [Manager.ReleaseForPod] would detach.
func (m *Manager) IsHeld(t target.Target) (bool, error) {
	return m.deps.Reconciler.Observer.IsHeld(m.releasable(t))
}

// IsWanted reports whether a waiting request could use one of the GPUs that [Manager.ReleaseForPod] would detach.
func (m *Manager) IsWanted(t target.Target) bool {
	return m.releasable(t).Any(m.deps.Allocator.IsWanted)
}
