package hotplug

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// TestAFaultAtEveryCall injects a fault into each call to a dependency in turn: an error or a crash, before and after its effect.
// The container starts with one GPU that must stay, and the operation is all or nothing.
func TestAFaultAtEveryCall(t *testing.T) {
	attach := func(gang bool) func(*daemon, target.Target) func() error {
		return func(d *daemon, to target.Target) func() error {
			req := attachTo(to, 2, gang)
			req.RequestID = "once"
			return func() error { _, err := d.m.Attach(context.Background(), req); return err }
		}
	}
	detach := func(force bool) func(*daemon, target.Target) func() error {
		return func(d *daemon, from target.Target) func() error {
			more := d.attach(from, 2, false)
			if force {
				d.hold(from, d.gpu(more[0].GPU.UUID), proc{ignoresTerm: true})
			}
			req := api.DetachRequest{IDs: []string{more[0].ID, more[1].ID}, Force: force, RequestID: "once"}
			return func() error {
				d.mayKill[more[0].GPU.UUID] = force
				_, err := d.m.Detach(context.Background(), req)
				return err
			}
		}
	}
	scale := func(count int) func(*daemon, target.Target) func() error {
		return func(d *daemon, c target.Target) func() error {
			d.attach(c, 1, false)
			req := scaleTo(c, count)
			req.RequestID = "once"
			return func() error { _, err := d.m.Scale(context.Background(), req); return err }
		}
	}
	move := func(force bool) func(*daemon, target.Target) func() error {
		return func(d *daemon, to target.Target) func() error {
			from := d.createPod(pod{name: "giver"}).target("main")
			held := d.gpu(d.attach(from, 2, force)[0].GPU.UUID)
			if force {
				d.hold(from, held, proc{ignoresTerm: true})
			}
			req := moveFrom(from, to)
			req.Force, req.Grace, req.RequestID = force, span(200*time.Millisecond), "once"
			return func() error {
				if d.mayKill[held.UUID] = force; len(d.list()) != 3 || len(d.free()) != 1 {
					d.t.Fatalf("a GPU has been with the scheduler: %+v", d.list())
				}
				_, err := d.m.Move(context.Background(), req)
				return err
			}
		}
	}
	serve := func(d *daemon, c target.Target) func() error {
		return func() error {
			_, err := d.m.ServePod(context.Background(), podRequest(c, 3, 0))
			if usable := len(d.openable(c)); err == nil && usable != 3 {
				d.t.Fatalf("the pod was served, and can open %d GPUs", usable)
			}
			return err
		}
	}
	// served prepares a container that has asked for two more GPUs itself.
	served := func(next func(*daemon, target.Target) func() error) func(*daemon, target.Target) func() error {
		return func(d *daemon, c target.Target) func() error {
			d.done(d.m.ServePod(context.Background(), podRequest(c, 3, 0)))
			return next(d, c)
		}
	}
	serveRestarted := func(d *daemon, c target.Target) func() error {
		d.stop(c)
		d.start(c)
		return serve(d, c)
	}
	release := func(d *daemon, c target.Target) func() error {
		return func() error { _, err := d.m.ReleaseForPod(context.Background(), c); return err }
	}
	keepAndRelease := func(d *daemon, c target.Target) func() error {
		return func() error {
			if err := d.m.KeepForPod(c, 0, 0); err != nil {
				return err
			}
			d.reconcileAll()
			return release(d, c)()
		}
	}
	forcePodDetach := func(d *daemon, c target.Target) func() error {
		held := d.counted(c).Where(ledger.Attachment.IsFromPod)[0].GPU
		d.hold(c, held, proc{ignoresTerm: true})
		return func() error {
			d.mayKill[held.UUID] = true
			_, err := d.m.DetachForPod(context.Background(), c, true)
			return err
		}
	}
	recovering := func(event func(*daemon, target.Target)) func(*daemon, target.Target) func() error {
		return func(d *daemon, c target.Target) func() error {
			event(d, c)
			return func() error { d.reconcileAll(); return nil }
		}
	}
	for name, tc := range map[string]struct {
		prepare       func(*daemon, target.Target) func() error
		before, after int
	}{
		"attach":                 {attach(false), 1, 3},
		"attach a gang":          {attach(true), 1, 3},
		"detach":                 {detach(false), 3, 1},
		"forced detach":          {detach(true), 3, 1},
		"scale up":               {scale(4), 2, 4},
		"scale down":             {scale(1), 2, 1},
		"move":                   {move(false), 1, 3},
		"forced move of a gang":  {move(true), 1, 3},
		"serve a pod":            {serve, 1, 3},
		"serve a restarted pod":  {served(serveRestarted), 3, 3},
		"keep for a pod":         {served(keepAndRelease), 3, 3},
		"release for a pod":      {served(release), 3, 1},
		"forced detach by a pod": {served(forcePodDetach), 3, 1},
		"container restart":      {recovering(func(d *daemon, c target.Target) { d.stop(c); d.start(c) }), 1, 1},
		"lost slave pod":         {recovering(func(d *daemon, _ target.Target) { d.firstChoice = 2; d.forceDelete(d.slaveList()[0]) }), 1, 1},
		"lost ledger":            {recovering(func(d *daemon, _ target.Target) { d.disk = nil; d.restart() }), 1, 1},
		// With DRA only the slave pods differ, so these are the operations that create or delete one.
		"DRA: attach":        {attach(false), 1, 3},
		"DRA: attach a gang": {attach(true), 1, 3},
		"DRA: detach":        {detach(false), 3, 1},
		"DRA: lost claim":    {recovering(func(d *daemon, _ target.Target) { d.firstChoice = 2; d.deleteClaim(d.slaveList()[0]) }), 1, 1},
		"change to DRA":      {recovering(func(d *daemon, _ target.Target) { d.firstChoice = 2; d.switchKind() }), 1, 1},
	} {
		t.Run(name, func(t *testing.T) {
			for _, kind := range []faultKind{errorBefore, errorAfter, crashBefore, crashAfter} {
				calls := 0
				for injected := true; injected && !t.Failed(); calls++ {
					synctest.Test(t, func(t *testing.T) {
						d := newDaemon(labelled{t, fmt.Sprintf("fault %d at call %d", kind, calls)})
						if strings.HasPrefix(name, "DRA: ") {
							d.switchKind()
						}
						c := d.createPod(pod{name: "nb"}).target("main")
						kept := d.gpu(d.attach(c, 1, false)[0].GPU.UUID)
						operation := tc.prepare(d, c)
						injected, _ = d.withFault(fault{kind: kind, after: calls}, func() { _ = operation() })

						d.settle()
						if n := len(d.counted(c)); n != tc.before && n != tc.after {
							d.t.Fatalf("half done: %d attachments", n)
						}
						if err := operation(); err != nil {
							d.t.Fatalf("the retry failed: %v", err)
						}
						d.settle()
						if n := len(d.counted(c)); n != tc.after || !d.running(c).opens(kept) {
							d.t.Fatalf("after the retry: %d attachments, want %d with %s among them", n, tc.after, kept.UUID)
						}
					})
				}
				if calls < 10 && !t.Failed() {
					t.Fatalf("only %d calls had a fault injected", calls)
				}
			}
		})
	}
}

type labelled struct {
	*testing.T
	label string
}

func (l labelled) Fatalf(format string, args ...any) {
	l.Helper()
	l.T.Fatalf(l.label+": "+format, args...)
}
