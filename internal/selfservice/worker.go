package selfservice

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// A pod gets a burst of calls to the manager, and after that one call per interval, because each call may create slave pods.
const (
	callBurst    = 10
	callInterval = 2 * time.Second
)

// worker serves one pod. If several updates arrive while it is busy, it acts only on the last.
type worker struct {
	// pod identifies the pod. Its Container is empty.
	pod      target.Target
	manager  Manager
	settings func() config.SelfService
	calls    *rate.Limiter
	// refusals and hints report on the current annotations. progress reports on the request that is being served, which may be older.
	refusals, hints, progress *eventRecorder
	// replies has the replies that report no problem.
	replies *eventRecorder
	// served is the last request that succeeded, or else the request that the pod had when the daemon started.
	served annotation.Request

	// updated signals a new desired state. retry signals that a failed request may succeed now, because the container
	// has started or stopped, or the settings have changed. Each buffers one signal.
	updated, retry chan struct{}

	mu      sync.Mutex
	desired desiredState
	// removed says that the annotation was removed, and that the manager may not know yet.
	removed bool
}

func newWorker(pod target.Target, manager Manager, settings func() config.SelfService, record func(target.Event), limiter eventLimiter) *worker {
	return &worker{
		pod: pod, manager: manager, settings: settings, calls: rate.NewLimiter(rate.Every(callInterval), callBurst),
		refusals: &eventRecorder{record: record, limiter: limiter}, hints: &eventRecorder{record: record, limiter: limiter},
		progress: &eventRecorder{record: record, limiter: limiter}, replies: &eventRecorder{record: record, limiter: limiter},
		updated: make(chan struct{}, 1), retry: make(chan struct{}, 1),
	}
}

// update sets the pod's desired state. It never blocks.
func (w *worker) update(state desiredState) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if state == w.desired {
		return
	}
	if state.containerID != w.desired.containerID {
		async.Notify(w.retry)
	}
	w.removed = w.removed || w.desired.hasRequest() && !state.hasRequest()
	w.desired = state
	async.Notify(w.updated)
}

// settingsChanged makes the worker check its pending request against the new settings. It never blocks.
func (w *worker) settingsChanged() {
	async.Notify(w.updated)
	async.Notify(w.retry)
}

func (w *worker) latest() (state desiredState, removed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.desired, w.removed
}

// run returns when ctx ends, or when the pod has ended and the manager has forgotten it.
func (w *worker) run(ctx context.Context) {
	var (
		current annotation.Request
		// refused is the last request that was refused and limits its wait. A reload must not bring it back.
		refused     annotation.Request
		lastReplyID string
		// forClient says that a client waits, or has waited, for the outcome of current.
		forClient bool
	)
	serving := &task{stop: func() {}}
	defer w.refusals.reset()
	defer w.hints.reset()
	defer w.replies.reset()
	defer func() { serving.stop() }()
	for {
		select {
		case <-ctx.Done():
			return
		case <-w.updated:
		}
		state, removed := w.latest()
		next := job{Request: state.request}
		if state.replyID != lastReplyID {
			next.replyID, lastReplyID = state.replyID, state.replyID
		}
		w.reportAnnotations(ctx, state, next.replyID != "")
		if state.refusal != "" && next.Wait.IsSet() {
			refused = next.Request
		} else if next.Request != refused {
			refused = annotation.Request{}
		}
		if next.Request == current.WithoutWait() && !serving.running.Load() { // removing the limit does not ask again
			current = next.Request
		}
		// A client that asks to return GPUs needs an outcome of its own, even if an earlier request is already trying.
		again := removed && state.hasRequest() || next.replyID != "" && !next.WantsGPUs() && serving.running.Load()
		// A client whose detach has failed asks for its GPUs again. They must stay even if that request is refused.
		detachWithdrawn := forClient && !current.WantsGPUs() && state.hasRequest()
		switch {
		case state.action == actionForget:
			serving.stop()
			w.serve(ctx, next)
			return
		case removed && state.action != actionServe:
			serving.stop()
			current, forClient = annotation.Empty(w.pod), false
			serving = w.start(ctx, job{Request: current})
		case state.action == actionServe && next.Request != refused && (next.Request != current || again):
			serving.stop()
			current, forClient, serving = next.Request, next.replyID != "", w.start(ctx, next)
			continue
		case detachWithdrawn, state.action == actionCancel && current.WantsGPUs(), checkLimits(current, w.settings()) != "": // a reload can lower a limit
			serving.stop()
			current = annotation.Request{}
		}
		if next.replyID != "" && state.refusal == "" {
			w.replyStatus(ctx, next, serving.running.Load())
		}
	}
}

// reportAnnotations records what is wrong with the pod's annotations. A client that has just asked gets a refusal even if it is not new.
func (w *worker) reportAnnotations(ctx context.Context, state desiredState, asked bool) {
	if asked {
		w.refusals.reset()
	}
	refusal := target.Event{Reason: annotation.ReasonRefused, Message: state.refusal, Request: target.RequestInfo{Kind: state.refusalKind, Final: true}}
	if state.refusal != "" {
		refusal = w.withRequestInfo(ctx, job{state.request, state.replyID}, refusal, annotation.Reply{})
		refusal.Target, refusal.Request.ID = w.pod, state.requestID
	}
	w.refusals.warn(refusal)
	w.hints.warn(target.Event{Target: w.pod, Reason: annotation.ReasonWarning, Message: state.hint})
}

// task is a job that is served in the background.
type task struct {
	// stop cancels the job and waits for it. It may be called more than once.
	stop    func()
	running atomic.Bool
}

func (w *worker) start(ctx context.Context, j job) *task {
	ctx, cancel := context.WithCancel(ctx)
	var serving sync.WaitGroup
	t := &task{stop: func() {
		cancel()
		serving.Wait()
		w.progress.reset()
	}}
	t.running.Store(true)
	serving.Go(func() {
		defer t.running.Store(false)
		w.serve(ctx, j)
	})
	return t
}
