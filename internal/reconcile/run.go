package reconcile

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"k8s.io/client-go/util/workqueue"

	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const (
	// ResyncInterval is how often every step runs for every container, to find drift that nothing announces.
	ResyncInterval = 15 * time.Second
	// RetryLimit is the longest pause before a failed step runs again.
	RetryLimit = 4 * time.Second
	firstRetry = 250 * time.Millisecond
)

// task is one step for one container. step is an index into steps.
type task struct {
	target target.Target
	step   int
}

type taskQueue = workqueue.TypedRateLimitingInterface[task]

// Run keeps every container in step with the ledger until ctx ends. It leaves workloads as they are when it stops.
func (r *Reconciler) Run(ctx context.Context) {
	queue := workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[task](firstRetry, RetryLimit))
	var running sync.WaitGroup
	defer running.Wait()
	defer queue.ShutDown()
	running.Go(func() { r.dispatch(ctx, queue) })

	last := map[target.Target]inputs{}
	exits := map[container.Ref]context.CancelFunc{}
	for resync := time.Tick(ResyncInterval); ; {
		ledgerChanged, slavesChanged, requestEnded := r.deps.Ledger.Changed(), r.deps.Slaves.Changed(), r.Requests.ended.Next()
		r.finishRebuild()
		next := r.readInputs()
		for t, now := range next {
			if before, seen := last[t]; !seen || !reflect.DeepEqual(now, before) {
				enqueue(queue, t, !seen || now.concernsAllSteps(before))
			}
		}
		last, exits = next, r.watchExits(ctx, &running, queue, next, exits)

		select {
		case <-ctx.Done():
			return
		case <-ledgerChanged:
		case <-slavesChanged:
		case <-requestEnded:
		case <-r.ping:
		case <-resync:
			r.Resync()
			clear(last)
		}
	}
}

// Ping returns once [Reconciler.Run] answers. Run waits for no dependency, so no answer means that the daemon itself is stuck.
func (r *Reconciler) Ping(ctx context.Context) error {
	select {
	case r.ping <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// enqueue adds all steps of a container, or only those that run on every change.
func enqueue(queue taskQueue, t target.Target, all bool) {
	for i, s := range steps {
		if all || s.onEveryChange {
			queue.Add(task{t, i})
		}
	}
}

// dispatch gives each task a goroutine of its own. The queue hands out a task again only after it is done.
func (r *Reconciler) dispatch(ctx context.Context, queue taskQueue) {
	var running sync.WaitGroup
	defer running.Wait()
	for {
		next, shutDown := queue.Get()
		if shutDown || ctx.Err() != nil {
			return
		}
		running.Go(func() {
			defer queue.Done(next)
			// The step skips attachments that are in flight. Run can miss the end of a short request, so check again.
			skips := r.attachments(next.target).Any(r.Requests.IsInFlight)
			result, err := r.runStep(ctx, steps[next.step], next.target)
			if skips && !steps[next.step].onEveryChange {
				result = result.Merge(requeueAfter(WaitPoll))
			}
			if result.RequeueAfter > 0 {
				queue.AddAfter(next, result.RequeueAfter)
			}
			if err == nil {
				queue.Forget(next)
				return
			}
			if queue.NumRequeues(next) == 0 && ctx.Err() == nil {
				r.deps.Log.Warn("a reconcile step has failed, and will be retried", "target", next.target.String(), "step", steps[next.step].name, "error", err)
			}
			queue.AddRateLimited(next)
		})
	}
}

// inputs are what a container's steps depend on. A change wakes only that container's steps.
type inputs struct {
	container                container.Ref
	inFlight, withoutRequest ledger.Attachments
	rebuilding               bool
	// slaves is nil while they are not known.
	slaves map[string]reserve.Slave
}

// concernsAllSteps reports whether a change matters to more than the steps that run on every change.
// An attachment that a request has just taken over leaves the other steps nothing new to do, and they would only slow that request down.
func (in inputs) concernsAllSteps(before inputs) bool {
	return in.container != before.container || !reflect.DeepEqual(in.withoutRequest, before.withoutRequest.Except(in.inFlight.Has))
}

func (r *Reconciler) readInputs() map[target.Target]inputs {
	all := map[target.Target]inputs{}
	state := r.deps.Ledger.View()
	slaves, _ := r.deps.Slaves.CachedSlaves()
	for _, t := range targetsOf(state, slaves) {
		grant, _ := state.GrantTo(t)
		list := state.Attachments.Of(t)
		in := inputs{container: container.Ref(grant.Container), inFlight: list.Where(r.Requests.IsInFlight), rebuilding: state.Rebuilding, slaves: maps.Clone(slaves)}
		in.withoutRequest = list.Except(in.inFlight.Has)
		own := list.SlavePods()
		maps.DeleteFunc(in.slaves, func(name string, slave reserve.Slave) bool { return slave.Target != t && !slices.Contains(own, name) })
		all[t] = in
	}
	return all
}

// watchExits makes sure that the exit of each container that has a GPU wakes its steps. It returns the watches that are now open.
func (r *Reconciler) watchExits(ctx context.Context, running *sync.WaitGroup, queue taskQueue, all map[target.Target]inputs,
	open map[container.Ref]context.CancelFunc) map[container.Ref]context.CancelFunc {
	next := map[container.Ref]context.CancelFunc{}
	for t, in := range all {
		ref := in.container
		if ref.ID == "" || len(in.withoutRequest.In(ledger.Attached)) == 0 {
			continue
		}
		if next[ref] = open[ref]; next[ref] != nil {
			continue
		}
		watch, cancel := context.WithCancel(ctx)
		next[ref] = cancel
		running.Go(func() {
			for r.deps.Processes.Wait(watch, ref) != nil {
				if !async.Sleep(watch, RetryLimit) {
					return
				}
			}
			enqueue(queue, t, true)
		})
	}
	for ref, cancel := range open {
		if next[ref] == nil {
			cancel()
		}
	}
	return next
}

// Targets returns the containers that the ledger or a slave pod names.
// It fails if the ledger is being rebuilt and the slave pods are not known.
func (r *Reconciler) Targets(ctx context.Context) ([]target.Target, error) {
	slaves, err := r.knownSlaves(ctx)
	return targetsOf(r.deps.Ledger.View(), slaves), err
}

func targetsOf(state ledger.State, slaves map[string]reserve.Slave) []target.Target {
	targets := state.Attachments.Targets()
	for _, slave := range orphans(state, slaves) {
		targets = append(targets, slave.Target)
	}
	for _, grant := range state.Grants {
		targets = append(targets, grant.Target)
	}
	return target.Sorted(targets)
}

// Resync starts a periodic sync: it drops old receipts and statuses, and makes the next run of each step check everything.
func (r *Reconciler) Resync() {
	r.resyncs.Add(1)
	r.finishRebuild()
	if slices.ContainsFunc(r.deps.Ledger.View().Receipts, ledger.Receipt.IsExpired) {
		r.deps.Ledger.Update(func(s *ledger.State) { s.Receipts = slices.DeleteFunc(s.Receipts, ledger.Receipt.IsExpired) })
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	targets := targetsOf(r.deps.Ledger.View(), nil)
	maps.DeleteFunc(r.statuses, func(t target.Target, _ *containerStatus) bool { return !slices.Contains(targets, t) })
}
