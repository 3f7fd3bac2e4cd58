package hotplug

import (
	"context"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/allocate"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/quota"
	"github.com/gpuhotplug/gpuhotplug/internal/reconcile"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// daemon is the core in a world. It does nothing by itself until runInBackground is called, so that a test decides when it acts.
type daemon struct {
	*world
	m          *Manager
	allocator  *allocate.Allocator
	reconciler *reconcile.Reconciler
}

func newDaemon(t failer) *daemon {
	d := &daemon{world: newWorld(t)}
	d.restart()
	return d
}

// restart forgets all that is not on disk.
func (d *daemon) restart() {
	w, log := d.world, slog.New(slog.DiscardHandler)
	l := ledger.New(d.stored(), d.save)
	l.Update(func(s *ledger.State) { s.Restart(fmt.Sprint("boot-", d.boot)) })
	w.mu.Lock()
	d.fault, d.crashed, d.ledger, d.acquired = fault{}, false, l, map[string]quota.Request{}
	d.detectedDRA = false
	w.mu.Unlock()
	uptime := func() ledger.Uptime { return ledger.Uptime(w.uptime()) }
	pods := reserve.PodChecker{Cluster: w, Runtime: worldRuntime{w}}
	placeholders := &reserve.Placeholders{Pool: w}
	d.allocator = allocate.New(allocate.Dependencies{
		Ledger: l, Reserver: placeholders, Placeholders: placeholders, Quota: worldQuota{w}, Pool: worldPool{w}, Pods: pods, Driver: w, Uptime: uptime, Log: log,
		Waited: func(string, error, time.Duration) {},
	})
	d.reconciler = reconcile.New(reconcile.Dependencies{
		Ledger: l, Pods: pods, Runtime: worldRuntime{w}, Slaves: w, Driver: w, Devices: worldDevices{w}, Processes: w, Files: w,
		IsReserving: d.allocator.IsReserving, KeepForQueue: d.allocator.KeepForQueue, Events: w.record, Uptime: uptime, Log: log,
	})
	d.m = New(Dependencies{Ledger: l, Allocator: d.allocator, Reconciler: d.reconciler, Quota: worldQuota{w}, Cluster: w, Driver: w, Events: w.record, Uptime: uptime})
	_ = l.Sync() // the disk may be down
}

// runInBackground starts what the real daemon runs. The returned group ends after ctx.
func (d *daemon) runInBackground(ctx context.Context) *sync.WaitGroup {
	var tasks sync.WaitGroup
	l, allocator, reconciler := d.ledger, d.allocator, d.reconciler
	tasks.Go(func() { l.Run(ctx, slog.New(slog.DiscardHandler)) })
	tasks.Go(func() { allocator.Run(ctx) })
	tasks.Go(func() { reconciler.Run(ctx) })
	return &tasks
}

// withFault runs work with a fault waiting, and restarts the daemon if that was a crash. injected is false if work ended first.
func (d *daemon) withFault(f fault, work func()) (injected, crashed bool) {
	d.mu.Lock()
	d.fault = f
	d.mu.Unlock()
	work()
	time.Sleep(time.Nanosecond) // on the simulated clock, this lets the goroutines that work has left behind finish
	d.mu.Lock()
	injected, crashed = d.fault.kind != f.kind, d.crashed
	d.fault, d.interrupted = fault{}, false
	d.mu.Unlock()
	if crashed {
		d.restart()
	}
	return injected, crashed
}

// reconcileAll is one periodic sync, and the work that its changes would wake, in a fixed order.
func (d *daemon) reconcileAll() {
	ctx := context.Background()
	d.reconciler.Resync()
	for round := 0; ; round++ {
		before := d.ledger.View()
		targets, _ := d.reconciler.Targets(ctx)
		for _, t := range targets {
			_ = d.reconciler.Reconcile(ctx, t) // checkSettled finds what stays undone
		}
		_ = d.allocator.ReserveLost(ctx)
		_ = d.allocator.SyncPlaceholders(ctx, false)
		if reflect.DeepEqual(before, d.ledger.View()) {
			break
		}
		if round == 20 {
			d.t.Fatalf("the ledger keeps changing: %+v", d.ledger.View())
		}
	}
	d.reconciler.Resync()
	d.allocator.PruneQueue()
	_ = d.ledger.Sync()
}

// settle brings every dependency back, gives the daemon time for grace periods and retries, and checks the result.
func (d *daemon) settle() {
	clear(d.down)
	delete(d.slow, preparing)
	d.healthySince = time.Now()
	defer func() { d.healthySince = time.Time{} }()
	for _, pause := range []time.Duration{0, 2, 10, 10, 10, 10, 10, 10, 10, 1} {
		time.Sleep(pause * time.Second)
		d.reconcileAll()
	}
	d.checkSettled()
}

func (d *daemon) counted(t target.Target) ledger.Attachments {
	return counted(d.m.attachments(), t, "")
}

func (d *daemon) list() []api.Attachment {
	result, err := d.m.List(context.Background(), api.ListRequest{})
	if err != nil {
		d.t.Fatalf("list: %v", err)
	}
	return result.Attachments
}

func (d *daemon) attach(t target.Target, count int, gang bool) []api.Attachment {
	d.t.Helper()
	result, err := d.m.Attach(context.Background(), attachTo(t, count, gang))
	if err != nil {
		d.t.Fatalf("attach: %v", err)
	}
	return result.Attachments
}

func (d *daemon) hasEvent(reason string) bool {
	return slices.ContainsFunc(d.events, func(e target.Event) bool { return e.Reason == reason })
}

func attachTo(t target.Target, count int, gang bool) api.AttachRequest {
	return api.AttachRequest{Namespace: t.Namespace, Pod: t.Pod, Container: t.Container, Count: &count, Gang: gang}
}

func where[S ~[]E, E any](list S, keep func(E) bool) S {
	return slices.DeleteFunc(slices.Clone(list), func(e E) bool { return !keep(e) })
}

func union[E comparable](list, more []E) []E {
	return slices.Concat(list, where(more, func(e E) bool { return !slices.Contains(list, e) }))
}
