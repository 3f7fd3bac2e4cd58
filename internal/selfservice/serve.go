package selfservice

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// retryPolicy says when a failed request is tried again. It depends on how soon the cause usually goes away.
// Under every policy, a request is also tried again when its container starts, and after a reload.
type retryPolicy int

const (
	retryOnStart retryPolicy = iota
	retryFast
	retrySlow
)

// These are the longest delays under retryFast and retrySlow.
const (
	maxFastRetry = 4 * time.Second
	maxSlowRetry = 5 * time.Minute
)

func newBackoffs() map[retryPolicy]wait.DelayFunc {
	upTo := func(limit time.Duration) wait.DelayFunc {
		return wait.Backoff{Duration: 250 * time.Millisecond, Factor: 2, Cap: limit, Steps: math.MaxInt}.DelayFunc()
	}
	return map[retryPolicy]wait.DelayFunc{retryFast: upTo(maxFastRetry), retrySlow: upTo(maxSlowRetry)}
}

// job is a request that a worker serves, and the ID with which the worker replies, if a client waits for the outcome.
type job struct {
	annotation.Request
	replyID string
}

// failsAtOnce reports whether the first failure is the job's outcome.
func (j job) failsAtOnce() bool { return j.Wait.IsSet() || j.replyID != "" && !j.WantsGPUs() }

// serve retries a request until it succeeds or ctx ends. A request that limits its wait is not retried, except to return GPUs.
func (w *worker) serve(ctx context.Context, j job) {
	final := j.failsAtOnce()
	if j.Wait.IsSet() && j.replyID == "" {
		w.awaitContainer(ctx, j)
	}
	for backoffs := newBackoffs(); w.calls.Wait(ctx) == nil; final = false {
		result, err := w.attempt(ctx, j)
		if ctx.Err() != nil {
			return
		}
		if err == nil {
			w.reportSuccess(ctx, j, result)
			return
		}
		failure := api.AsError(err)
		if final {
			w.reportFinalFailure(ctx, j, failure)
			if j.WantsGPUs() && len(failure.Processes) == 0 {
				return
			}
			j.replyID = ""
			async.Sleep(ctx, maxFastRetry) // a client that wants to keep the GPUs withdraws the request meanwhile
			continue
		}
		var retry <-chan time.Time
		if policy := w.reportFailure(ctx, j, failure); policy != retryOnStart {
			retry = time.After(backoffs[policy]())
		}
		select {
		case <-ctx.Done():
		case <-retry:
		case <-w.retry:
			backoffs = newBackoffs()
		}
	}
}

// awaitContainer keeps a request in a pod's manifest from using up its only attempt before the container has started.
func (w *worker) awaitContainer(ctx context.Context, j job) {
	for state, _ := w.latest(); state.containerID == "" && ctx.Err() == nil; state, _ = w.latest() {
		w.reportFailure(ctx, j, &api.Error{Kind: api.ErrNotFound})
		select {
		case <-ctx.Done():
		case <-w.retry:
		}
	}
}

// attempt submits a request once, and meanwhile reports in Events what the request is waiting for.
func (w *worker) attempt(ctx context.Context, j job) (result api.Result, err error) {
	ctx, reports := async.ListenForProgress(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		result, err = w.submit(ctx, j.Request)
	}()
	text := "the node is working on the request"
	var stillWaiting <-chan time.Time
	if j.replyID != "" { // a client must be able to tell a slow node from a silent one
		stillWaiting = time.After(minReportedWait)
	}
	for {
		select {
		case <-done:
			return result, err
		case text = <-reports:
			stillWaiting = time.After(minReportedWait)
		case <-stillWaiting:
			w.report(ctx, j, text, target.Event{Reason: annotation.ReasonWaiting, Message: text})
		}
	}
}

// submit passes a request to the manager.
func (w *worker) submit(ctx context.Context, req annotation.Request) (api.Result, error) {
	// Removing the annotation and adding it again makes a new request, however quickly that was done.
	if _, removed := w.latest(); removed || !req.WantsGPUs() {
		result, err := w.manager.ServeAnnotation(ctx, target.AnnotationRequest{Target: w.pod})
		if ctx.Err() != nil || err != nil && !errors.Is(err, api.ErrBusy) {
			return result, cmp.Or(err, ctx.Err())
		}
		w.mu.Lock()
		w.removed = false
		w.mu.Unlock()
		w.served = annotation.Request{}
		if !req.WantsGPUs() {
			return result, err
		}
	}
	if err := w.checkPodLimit(ctx, req); err != nil {
		return api.Result{}, err
	}
	current := func() target.AnnotationRequest { return withSettings(req, w.settings()) }
	submitted := current()
	submitted.Current = current
	return w.manager.ServeAnnotation(ctx, submitted)
}

// checkPodLimit counts the GPUs that an operator attached to the pod's other containers, which the manager does not count.
// GPUs that the annotation attached to other containers do not matter, because the manager detaches them first.
func (w *worker) checkPodLimit(ctx context.Context, req annotation.Request) error {
	attachments, err := w.attachments(ctx)
	var own, others int
	for _, a := range attachments {
		if a.Container == req.Target.Container {
			own++
		} else if a.Source != api.SourceAnnotation {
			others++
		}
	}
	if count, limit := req.Count.Value, w.settings().MaxPerPod; count > own && count+others > limit {
		kind := api.ErrBusy // which is retried
		if req.Wait.IsSet() {
			kind = api.ErrDenied
		}
		return api.Errorf(kind, "the pod's other containers have %d of the %d hot-plugged GPUs that this node allows a pod: ask for fewer", others, limit)
	}
	return err
}

func (w *worker) attachments(ctx context.Context) ([]api.Attachment, error) {
	listed, err := w.manager.List(ctx, api.ListRequest{Namespace: w.pod.Namespace, Pod: w.pod.Pod})
	return slices.DeleteFunc(listed.Attachments, func(a api.Attachment) bool { return a.PodUID != w.pod.PodUID }), err
}
