package reconcile

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/cri"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// grantOptions say what the caller of grant already knows.
type grantOptions struct {
	// starting is the run of the container that the runtime is about to start.
	starting *cri.Container
	// justReserved says that the kubelet has just confirmed the reservations.
	justReserved bool
}

// Grant gives a container those GPUs in list that it should have and lacks. An attach or a move that cannot be finished is aborted.
func (r *Reconciler) Grant(ctx context.Context, t target.Target, list ledger.Attachments) (Result, error) {
	return r.grant(ctx, t, list, grantOptions{})
}

// GrantReserved is [Reconciler.Grant] for GPUs that the allocator has just reserved.
func (r *Reconciler) GrantReserved(ctx context.Context, t target.Target, list ledger.Attachments) (Result, error) {
	return r.grant(ctx, t, list, grantOptions{justReserved: true})
}

// HasAttachments reports whether a new run of the container should get GPUs. It never blocks.
func (r *Reconciler) HasAttachments(t target.Target) bool {
	return len(r.attachments(t).In(ledger.Granting, ledger.Attached)) > 0
}

// RestoreStarting gives its GPUs to a container that the runtime has created, and does not report as running yet.
// From then on the ledger knows this run, so the background steps can take over if this fails.
func (r *Reconciler) RestoreStarting(ctx context.Context, t target.Target, c cri.Container) error {
	_, err := r.grant(ctx, t, r.withoutRequest(t), grantOptions{starting: &c})
	return err
}

func (r *Reconciler) grantInBackground(ctx context.Context, t target.Target) (Result, error) {
	return r.grant(ctx, t, r.withoutRequest(t), grantOptions{})
}

func (r *Reconciler) grant(ctx context.Context, t target.Target, list ledger.Attachments, options grantOptions) (result Result, err error) {
	// Other attachments in the phase Reserving belong to the allocator.
	pending := func() ledger.Attachments {
		return r.current(list).Where(func(a ledger.Attachment) bool {
			return a.Phase == ledger.Granting || a.Phase == ledger.Attached || a.Phase == ledger.Reserving && a.IsMoveDestination()
		})
	}
	if len(pending()) == 0 {
		return result, nil
	}
	unlock, err := r.locks.Lock(ctx, lockKey{t, grantLock})
	if err != nil {
		r.abort(ctx, pending())
		return result, err
	}
	defer unlock()
	if len(pending()) == 0 {
		return result, nil
	}
	_, _ = r.revoke(ctx, t) // so that nothing is given whose reservation has ended. The step revoke reports a failure
	ref, locateErr := r.locate(ctx, t, options.starting)
	if attached := pending().In(ledger.Attached); len(attached) > 0 {
		result, err = r.restore(ctx, ref, attached, locateErr)
	}
	for _, request := range pending().In(ledger.Reserving, ledger.Granting).ByRequest() {
		finished, failure := Result{}, locateErr
		if failure == nil {
			finished, failure = r.finishAttach(ctx, ref, request, options)
		}
		if failure != nil {
			r.abort(ctx, request)
		}
		result, err = result.Merge(finished), errors.Join(err, failure)
	}
	return result, err
}

// abort undoes attaches and moves, unless they failed only because the daemon is stopping.
func (r *Reconciler) abort(ctx context.Context, list ledger.Attachments) {
	if ctx.Err() == nil {
		r.deps.Ledger.Update(func(s *ledger.State) { s.Abort(list, r.deps.Uptime()) })
	}
}

// finishAttach takes the attachments of one attach or move to the phase Attached.
func (r *Reconciler) finishAttach(ctx context.Context, ref container.Ref, request ledger.Attachments, options grantOptions) (Result, error) {
	if request[0].Phase == ledger.Reserving {
		if ready, err := r.takeOverSlaves(request); !ready {
			return requeueAfter(HolderPoll), err
		}
	}
	if err := r.relabel(ctx, r.current(request)); err != nil {
		return Result{}, err
	}
	if err := checkUninterrupted(r.current(request), request); err != nil {
		return Result{}, err
	}
	async.ReportProgress(ctx, "giving the container access")
	given, err := r.ensureAccess(ctx, ref, r.current(request), options.justReserved)
	if err == nil {
		_, err = r.injectFiles(request[0].Target, ref)
	}
	if err != nil {
		return Result{}, err
	}
	now, lease := time.Now().UTC().Truncate(time.Second), ledger.NewLease(request[0].Terms.TTL, r.deps.Uptime())
	var attached ledger.Attachments
	err = r.deps.Ledger.Commit(func(s *ledger.State) error {
		if err := checkUninterrupted(s.Attachments.Where(request.Has), request); err != nil {
			return err
		}
		s.Edit(s.Attachments.Where(request.HasDestinationOf), func(source *ledger.Attachment) { source.SlavePod, source.Revocation.Reason = "", ledger.Moved })
		attached = s.Transition(ledger.OnGranted, request, func(a *ledger.Attachment) { a.AttachedAt, a.From, a.Lease = now, "", cmp.Or(a.Lease, lease) })
		s.UpdateReceipt(request[0].Request, attached)
		return nil
	})
	if err != nil {
		return Result{}, err
	}
	r.deps.Events.Normal(request[0].Target, "GPUAttached", "attached %v", attached)
	return Result{Warnings: union(r.advise(ref, attached), given.warnings)}, nil
}

// ErrInterrupted is the failure of an attach or a move that another step or request has aborted.
var ErrInterrupted = api.Errorf(api.ErrUnavailable, "the request was interrupted by a detach, an eviction or another pod: retry")

// checkUninterrupted fails unless all of a request's attachments are still to be granted.
func checkUninterrupted(now, request ledger.Attachments) error {
	switch {
	case len(now.In(ledger.Granting)) < len(request):
		return ErrInterrupted
	case !now.All(ledger.Attachment.IsReserved):
		return api.Errorf(api.ErrUnavailable, "a slave pod was deleted during the attach: retry")
	}
	return nil
}

// filesInterval is how often the driver's files are checked for drift, which costs more than the rest of a periodic sync.
const filesInterval = 2 * time.Minute

// restore gives attached GPUs to a container that lacks them: after a restart, a lost reservation, a cancelled detach, or drift.
// locateErr is why the container was not found, if it was not.
func (r *Reconciler) restore(ctx context.Context, ref container.Ref, attached ledger.Attachments, locateErr error) (Result, error) {
	t := attached[0].Target
	if locateErr != nil {
		if r.setWaiting(attached, api.StateWaitingForContainer); errors.Is(locateErr, api.ErrNotFound) {
			locateErr = nil
		}
		return requeueAfter(WaitPoll), locateErr
	}
	relabelErr := r.relabel(ctx, attached.Where(isMislabelled))
	if attached = usable(r.current(attached)).Except(isMislabelled); len(attached) == 0 {
		return Result{}, relabelErr
	}
	status := r.statusOf(t)
	given, err := r.ensureAccess(ctx, ref, attached, false)
	status.restoring = status.restoring || status.restarted || given.newDevices
	changed := given.changed
	if err == nil && (changed || time.Since(status.filesChecked) >= filesInterval) {
		var injected bool
		injected, err = r.injectFiles(t, ref)
		changed = changed || injected
	}
	if err != nil {
		status.filesChecked = time.Time{}
		return r.restoreFailed(ref, attached, err), errors.Join(relabelErr, err)
	}
	r.setWaiting(attached, "")
	if changed && status.restoring {
		r.deps.Events.Normal(t, "GPURestored", "the container has %v again", attached)
	} else if changed {
		r.deps.Events.Warning(t, "GPURepaired", "a device file, grant or driver file of %v had gone, and was put back", attached)
	}
	if status.restarted {
		r.reportMissingDriverFiles(t, ref)
	}
	status.restarted, status.restoring = false, false
	return Result{Warnings: given.warnings}, relabelErr
}

func (r *Reconciler) restoreFailed(ref container.Ref, attached ledger.Attachments, cause error) Result {
	// An exit of the container can fail any call, with any error.
	if running, err := r.deps.Processes.Running(ref); !running && err == nil {
		r.setWaiting(attached, api.StateWaitingForContainer)
		return requeueAfter(WaitPoll)
	}
	if !errors.Is(cause, errChanged) && r.setWaiting(attached, api.StateGranting) {
		r.deps.Events.Warning(attached[0].Target, "GPURepairFailed", "the container cannot be given %v again: %s", attached, advice.OneLine(cause))
	}
	return Result{}
}

// setWaiting reports whether the state is new for any of the attachments.
func (r *Reconciler) setWaiting(list ledger.Attachments, state api.AttachmentState) bool {
	list = list.Where(func(a ledger.Attachment) bool { return a.Waiting != state })
	r.edit(list, func(a *ledger.Attachment) { a.Waiting = state })
	return len(list) > 0
}

// injectFiles reports whether one of the driver's files was missing. The caller holds grantLock.
func (r *Reconciler) injectFiles(t target.Target, ref container.Ref) (changed bool, err error) {
	status := r.statusOf(t)
	status.filesChecked = time.Time{}
	if changed, err = r.deps.Files.Inject(ref); err == nil {
		status.filesChecked = time.Now()
	}
	return changed, err
}
