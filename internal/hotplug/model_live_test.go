package hotplug

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// TestModelWithSlowDependencies runs the daemon's own goroutines, with requests that overlap and dependencies that are slow.
// Besides the promises, it checks that no dependency delays a revocation. Goroutines race here, so a seed may not repeat a run.
func TestModelWithSlowDependencies(t *testing.T) {
	search(t, func(t *rapid.T, m *model) {
		l := &liveModel{model: m}
		l.start()
		defer l.stop(false)
		t.Repeat(map[string]func(*rapid.T){
			"request": l.request, "another request": l.request, "a third request": l.request,
			"event": l.event, "another event": l.event,
			"policy": l.policy, "slowness": l.slowness, "time passes": l.pass, "more time passes": l.pass,
			"crash": func(t *rapid.T) {
				if rapid.IntRange(0, 3).Draw(t, "really") == 3 {
					l.stop(true)
					l.restart()
					l.start()
				}
			},
			"": l.checkRevoked,
		})
	})
}

// liveModel is a model whose daemon runs in the background.
type liveModel struct {
	*model
	ctx    context.Context
	cancel func()
	tasks  *sync.WaitGroup
	// serving keeps the calls of ServePod for one container apart.
	serving async.Locks[target.Target]
	// kernelQuickFrom is when the last slow call to the kernel or systemd has certainly ended.
	kernelQuickFrom time.Time
}

func (l *liveModel) start() {
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.tasks = l.runInBackground(l.ctx)
}

func (l *liveModel) stop(crash bool) {
	l.locked(func() { l.crashed = crash; clear(l.slow) })
	l.cancel()
	l.tasks.Wait()
	time.Sleep(time.Minute) // the poll that waiting requests share can outlive them
	l.locked(func() {
		if l.interrupted = false; len(l.acquired) > 0 {
			l.t.Errorf("requests that have ended still count against the quota: %+v", l.acquired)
		}
	})
}

func (l *liveModel) locked(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
}

func (l *liveModel) request(t *rapid.T) {
	to, other, force := l.drawTarget(t), l.drawTarget(t), rapid.IntRange(0, 2).Draw(t, "force") == 2
	attach := attachTo(to, rapid.IntRange(1, 2).Draw(t, "count"), rapid.Bool().Draw(t, "gang"))
	drawTerms(t, &attach)
	attach.DeviceClass = l.drawClass(t)
	named, scale, move := attach, scaleTo(to, *attach.Count), moveFrom(other, to)
	named.Count, named.GPUs = nil, []string{rapid.SampledFrom(l.gpus).Draw(t, "gpu").UUID}
	scale.Force, move.Force = force, force
	m, ctx, serving := l.m, l.ctx, &l.serving
	requests := []func() (api.Result, error){
		func() (api.Result, error) { return m.Attach(ctx, attach) },
		func() (api.Result, error) { return m.Attach(ctx, attach) },
		func() (api.Result, error) { return m.Attach(ctx, named) },
		func() (api.Result, error) { return m.Scale(ctx, scale) },
		func() (api.Result, error) { return m.Move(ctx, move) },
		func() (api.Result, error) {
			return m.Detach(ctx, api.DetachRequest{Namespace: to.Namespace, Pod: to.Pod, Force: force})
		},
		func() (api.Result, error) { return m.Detach(ctx, api.DetachRequest{All: true, Force: force}) },
		func() (api.Result, error) {
			return m.Renew(ctx, api.RenewRequest{Namespace: to.Namespace, Pod: to.Pod, TTL: *span(time.Minute)})
		},
		func() (api.Result, error) {
			return m.ServeAnnotation(ctx, target.AnnotationRequest{Target: to, Count: *attach.Count - 1, NamespaceLimit: 3, Patience: time.Second})
		},
		func() (api.Result, error) {
			unlock, err := serving.Lock(ctx, to) // as package ondemand does
			if err != nil {
				return api.Result{}, err
			}
			defer unlock()
			return m.ServePod(ctx, podRequest(to, *attach.Count, time.Duration(attach.Wait)))
		},
		func() (api.Result, error) { return api.Result{}, m.KeepForPod(to, time.Minute, 0) },
		func() (api.Result, error) { return m.ReleaseForPod(ctx, to) },
		func() (api.Result, error) { return m.DetachForPod(ctx, to, force) },
	}
	kind := rapid.Uint64().Draw(t, "request") * 2654435761 % uint64(len(requests))
	t.Logf("request %d for %v from %v, force %v", kind, to, other, force)
	l.locked(func() { l.allowForce(force && (kind >= 3 && kind <= 6 || kind == 12)) })
	l.tasks.Go(func() { _, _ = requests[kind]() })
}

func (l *liveModel) event(t *rapid.T) {
	l.locked(func() {
		l.drawInstantEvent(t)()
		l.announce()
	})
}

// policy changes the namespaces' quota, and gives the pods priorities or takes them away.
func (l *liveModel) policy(t *rapid.T) {
	l.locked(func() {
		l.quota = rapid.IntRange(0, 3).Draw(t, "quota")
		for _, p := range values(l.pods) {
			p.priority = rapid.SampledFrom([]target.Priority{{}, priority(1), priority(2)}).Draw(t, "priority")
		}
	})
}

func (l *liveModel) slowness(t *rapid.T) {
	part := rapid.SampledFrom([]string{"", disk, apiServer, kubelet, runtime, driver, procfs, systemd, kernel, "scheduler", preparing}).Draw(t, "dependency")
	delay := rapid.SampledFrom([]time.Duration{10 * time.Millisecond, time.Second, 20 * time.Second}).Draw(t, "delay")
	l.locked(func() {
		switch part {
		case "":
			clear(l.slow)
			l.scheduling = 0
		case "scheduler":
			l.scheduling = delay
		case kernel, systemd:
			l.slow[part] = min(delay, 100*time.Millisecond)
		default:
			l.slow[part] = delay
		}
	})
}

func (l *liveModel) pass(t *rapid.T) {
	time.Sleep(rapid.SampledFrom([]time.Duration{5 * time.Millisecond, 300 * time.Millisecond, 3 * time.Second, 25 * time.Second}).Draw(t, "time"))
}

// checkRevoked checks that no container has a rule for a GPU whose reservation or lease has ended, or that is being detached.
// Only a slow kernel or systemd may delay that.
func (l *liveModel) checkRevoked(t *rapid.T) {
	synctest.Wait()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.slow[kernel]+l.slow[systemd] > 0 {
		l.kernelQuickFrom = time.Now().Add(time.Second)
	}
	// Only then can the next event come between the daemon's last check of a reservation and its grant.
	if l.interrupted = time.Now().Before(l.kernelQuickFrom); l.interrupted {
		return
	}
	for _, r := range where(l.runs, func(r *run) bool { return r.alive }) {
		for _, g := range l.gpus {
			entitled := l.ledger.View().Attachments.Of(r.target).In(ledger.Granting, ledger.Attached).Any(func(a ledger.Attachment) bool {
				expired := a.Phase == ledger.Attached && a.Lease.Ends != 0 && l.uptime() > time.Duration(a.Lease.Ends)
				return a.GPU.UUID == g.UUID && l.slaveOf(g) != nil && !expired
			})
			if r.rules[g.Files[0]] && !r.native(g.Files[0]) && !entitled {
				t.Fatalf("%v can still open %s: %+v", r.target, g.UUID, l.ledger.View().Attachments)
			}
		}
	}
}
