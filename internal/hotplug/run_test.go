package hotplug

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/allocate"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reconcile"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// scene is a running daemon on a simulated clock, and a container with one GPU attached.
type scene struct {
	*daemon
	c   target.Target
	gpu device.GPU
}

func running(t *testing.T, name string, play func(*testing.T, scene)) {
	runningOn(t, name, func(*world) {}, play)
}

// runningOn is running, in a world that setUp has changed.
func runningOn(t *testing.T, name string, setUp func(*world), play func(*testing.T, scene)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			d := newDaemon(t)
			setUp(d.world)
			c := d.createPod(pod{name: "nb"}).target("main")
			// The simulated clock stops when this function returns, so the daemon's calls must have ended by then.
			ctx, stop := context.WithCancel(t.Context())
			defer d.runInBackground(ctx).Wait()
			defer stop()
			s := scene{d, c, d.gpu(d.attach(c, 1, false)[0].GPU.UUID)}
			s.wait(time.Second)
			play(t, s)
		})
	})
}

// change changes the world in one step.
func (s scene) change(event func()) {
	s.mu.Lock()
	event()
	s.mu.Unlock()
	s.wait(0)
}

// wait lets time pass, and a little more, so that timers which are due at its end have fired.
func (s scene) wait(d time.Duration) {
	time.Sleep(d + time.Microsecond)
	synctest.Wait()
}

func (s scene) expect(what string, holds func() bool) {
	s.t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if !holds() {
		s.t.Fatalf("expected that %s; attachments %+v, events %+v", what, s.list(), s.events)
	}
}

// takes fails unless work takes this long on the simulated clock, give or take a millisecond.
func (s scene) takes(want time.Duration, work func()) {
	s.t.Helper()
	start := time.Now()
	if work(); (time.Since(start) - want).Abs() > time.Millisecond {
		s.t.Fatalf("it took %v, want %v", time.Since(start), want)
	}
}

func (s scene) open() bool  { return s.running(s.c).opens(s.gpu) }
func (s scene) empty() bool { return len(s.slaves) == 0 && len(s.list()) == 0 }
func (s scene) held() bool  { return len(s.procs) > 0 }

func (s scene) is(state api.AttachmentState) func() bool {
	return func() bool { return len(s.list()) == 1 && s.list()[0].State == state }
}

func TestTheTarget(t *testing.T) {
	running(t, "restarts", func(_ *testing.T, s scene) {
		slave := s.list()[0].SlavePod
		s.change(func() { s.stop(s.c) })
		s.wait(5 * time.Minute)
		s.expect("the GPU waits", s.is(api.StateWaitingForContainer))
		s.change(func() { s.start(s.c) })
		s.wait(time.Second)
		s.expect("the new container has it", func() bool { return s.open() && s.hasEvent("GPURestored") && s.list()[0].SlavePod == slave })
	})
	running(t, "is replaced by a pod of its name", func(_ *testing.T, s scene) {
		s.change(func() { s.c = s.createPod(pod{name: "nb"}).target("main") })
		s.wait(time.Second)
		s.expect("the GPU is free", func() bool { return s.empty() && !s.open() })
	})
	running(t, "ends while the API server is down", func(_ *testing.T, s scene) {
		s.change(func() { s.down[apiServer] = true; s.deletePod("nb") })
		s.wait(time.Hour)
		s.expect("nothing is released on a guess", s.is(api.StateWaitingForContainer))
		s.change(func() { clear(s.down) })
		s.wait(time.Second)
		s.expect("work resumes", s.empty)
	})
	running(t, "restarts after its slave pod went unseen", func(_ *testing.T, s scene) {
		s.change(func() { s.down[apiServer] = true; s.forceDelete(s.slaveOf(s.gpu)); s.stop(s.c); s.start(s.c) })
		s.wait(time.Minute)
		s.expect("the new container gets nothing without a reservation", func() bool { return !s.open() })
		s.change(func() { clear(s.down) })
		s.wait(reconcile.RetryLimit)
		s.expect("it gets the GPU with a new one", s.open)
	})
	running(t, "ends for good while its pod goes on", func(_ *testing.T, s scene) {
		s.change(func() { s.stop(s.c) })
		s.wait(time.Minute)
		s.change(func() { s.pods["nb"].done = []string{"main"} })
		s.wait(reconcile.StoppedPodPoll + reconcile.WaitPoll)
		s.expect("the GPU is free", s.empty)
	})
	running(t, "loses its grant", func(_ *testing.T, s scene) {
		s.change(func() { clear(s.running(s.c).rules) })
		s.wait(reconcile.ResyncInterval)
		s.expect("it is repaired", func() bool { return s.open() && s.hasEvent("GPURepaired") })
	})
}

func TestTheSlavePod(t *testing.T) {
	running(t, "is evicted", func(_ *testing.T, s scene) {
		var holder *proc
		s.change(func() { holder = s.hold(s.c, s.gpu, proc{ignoresTerm: true}); s.evict(s.slaveOf(s.gpu)) })
		s.wait(podGrace)
		s.expect("the holder is in its grace period", func() bool { return !s.open() && s.held() && !holder.terminated.IsZero() })
		s.wait(2 * time.Second)
		s.expect("the GPU was reclaimed", func() bool { return s.empty() && !s.held() && len(s.window) == 0 })
	})
	running(t, "is evicted just before its target", func(_ *testing.T, s scene) {
		s.change(func() { s.hold(s.c, s.gpu, proc{}); s.evict(s.slaveOf(s.gpu)) })
		s.wait(reconcile.NodeDrainSkew / 2)
		s.change(func() { s.pods["nb"].terminating = true })
		s.wait(podGrace)
		s.expect("the target had its whole grace period", func() bool { return s.open() && s.held() })
		s.wait(30*time.Second - reconcile.ReclaimMargin)
		s.expect("an overdue target does not outlast the reservation", func() bool { return s.empty() && !s.held() && len(s.window) == 0 })
	})
	running(t, "is force-deleted", func(_ *testing.T, s scene) {
		s.change(func() { s.hold(s.c, s.gpu, proc{}); s.firstChoice = 1; s.forceDelete(s.slaveOf(s.gpu)) })
		s.wait(time.Second)
		s.expect("the same GPU is reserved again", func() bool { return s.open() && s.held() && len(s.slaves) == 1 && s.slaveOf(s.gpu) != nil })
	})
	running(t, "is evicted while a sidecar holds the GPU", func(_ *testing.T, s scene) {
		s.change(func() { s.hold(s.c, s.gpu, proc{inSidecar: true}); s.evict(s.slaveOf(s.gpu)) })
		s.wait(2 * time.Minute)
		s.expect("the GPU is reserved again", func() bool { return s.held() && s.slaveOf(s.gpu) != nil && s.slaveOf(s.gpu).Evicted.IsZero() })
	})
	running(t, "is evicted while the container cannot be searched", func(_ *testing.T, s scene) {
		s.change(func() { s.hold(s.c, s.gpu, proc{}); s.unsearchable = true; s.evict(s.slaveOf(s.gpu)) })
		s.wait(2 * time.Minute)
		s.expect("the GPU is reserved again", func() bool { return s.held() && s.slaveOf(s.gpu) != nil && s.slaveOf(s.gpu).Evicted.IsZero() })
	})
	running(t, "is force-deleted while the driver is down", func(_ *testing.T, s scene) {
		s.change(func() { s.down[driver] = true; s.forceDelete(s.slaveOf(s.gpu)) })
		s.expect("the GPU is reserved again", s.open)
	})
	running(t, "is force-deleted while an attach waits for the scheduler", func(t *testing.T, s scene) {
		s.change(func() { s.scheduling, s.firstChoice = 10*time.Second, 1 })
		attached := make(chan error)
		go func() {
			_, err := s.m.Attach(t.Context(), attachTo(s.c, 1, false))
			attached <- err
		}()
		s.wait(time.Second)
		s.change(func() { s.scheduling = 0; s.forceDelete(s.slaveOf(s.gpu)) })
		s.wait(reconcile.WaitPoll)
		s.expect("access ends meanwhile", func() bool { return !s.open() })
		if err := <-attached; err != nil {
			t.Fatal(err)
		}
		s.wait(time.Second)
		s.expect("the container has both GPUs", func() bool { return s.open() && len(s.slaves) == 2 })
	})
	running(t, "of a gang is force-deleted", func(_ *testing.T, s scene) {
		gang := s.attach(s.c, 3, true)
		s.change(func() { s.creates, s.firstChoice = 0, 3; s.forceDelete(s.slaves[gang[0].SlavePod]) })
		s.expect("one call gets all of it back", func() bool { return s.creates == 1 && len(s.free()) == 0 })
	})
	running(t, "is lost while a finished pod is listed and the API server is down", func(_ *testing.T, s scene) {
		s.change(func() {
			s.hold(s.c, s.gpu, proc{})
			s.finishPod(s.createPod(pod{name: "done"}))
			s.finished = reserve.Allocations{{DeviceID: s.gpu.UUID, Namespace: "ml", Pod: "done"}}
			s.down[apiServer] = true
			s.forceDelete(s.slaveOf(s.gpu))
		})
		s.wait(time.Minute)
		s.expect("access ends, and nothing is killed on a guess", func() bool { return !s.open() && s.held() })
		s.change(func() { clear(s.down) })
		s.wait(allocate.LostRetryLimit + reconcile.WaitPoll)
		s.expect("the GPU is reserved again", s.open)
	})
	running(t, "is lost while a claim that cannot be read has the GPU", func(_ *testing.T, s scene) {
		s.change(func() {
			s.hold(s.c, s.gpu, proc{})
			s.createPod(pod{name: "monitor"})
			s.finished = reserve.Allocations{{DeviceID: s.gpu.UUID, Namespace: "ml", Pod: "monitor", Unconfirmed: true}}
			s.forceDelete(s.slaveOf(s.gpu))
		})
		s.wait(time.Minute)
		s.expect("access ends, and nothing is killed on a guess", func() bool { return !s.open() && s.held() })
		s.change(func() { s.finished = nil })
		s.wait(allocate.LostRetryLimit + reconcile.WaitPoll)
		s.expect("the GPU is reserved again", s.open)
	})
	running(t, "is force-deleted and cannot be replaced", func(t *testing.T, s scene) {
		s.change(func() {
			s.hold(s.c, s.gpu, proc{ignoresTerm: true})
			s.cordoned = true
			s.forceDelete(s.slaveOf(s.gpu))
		})
		s.expect("access ends at once", func() bool { return !s.open() })
		s.wait(time.Minute)
		s.expect("the holder lives", func() bool { return s.held() && s.is(api.StateWaitingForGPU)() })
		s.change(func() { s.createPod(pod{name: "rival", own: []device.GPU{s.gpu}}) })
		s.wait(reconcile.WaitPoll + reconcile.HolderPoll)
		s.expect("it ends once another pod has the GPU", func() bool { return s.empty() && !s.held() && s.hasEvent("GPUTaken") })
	})
}

func TestDetachFinishesByItself(t *testing.T) {
	running(t, "after an outage of the API server", func(t *testing.T, s scene) {
		s.change(func() { s.down[apiServer] = true })
		_, err := s.m.Detach(t.Context(), api.DetachRequest{Namespace: "ml", Pod: "nb"})
		wantError(t, err, api.ErrUnavailable, "is revoked")
		s.expect("access has ended", func() bool { return !s.open() && s.is(api.StateReleasing)() })
		s.change(func() { clear(s.down) })
		s.wait(reconcile.RetryLimit)
		s.expect("the GPU is free", s.empty)
	})
	running(t, "after its caller has gone", func(t *testing.T, s scene) {
		s.change(func() { s.hold(s.c, s.gpu, proc{ignoresTerm: true}); s.mayKill[s.gpu.UUID] = true })
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := s.m.Detach(ctx, api.DetachRequest{All: true, Force: true})
		wantError(t, err, api.ErrUnavailable, "finishes by itself")
		s.wait(defaultGrace)
		s.expect("the GPU is free", s.empty)
	})
	for name, holder := range map[string]proc{"after a sidecar lets go": {inSidecar: true}, "after an unkillable holder goes": {unkillable: true}} {
		running(t, name, func(t *testing.T, s scene) {
			s.change(func() { holder = *s.hold(s.c, s.gpu, holder); s.mayKill[s.gpu.UUID] = true })
			_, err := s.m.Detach(t.Context(), api.DetachRequest{All: true, Force: true})
			wantError(t, err, api.ErrBusy, "stays reserved")
			if named := api.AsError(err).Processes; len(named) != 1 || named[0].PID != holder.pid {
				t.Fatalf("the error names %+v, want PID %d", named, holder.pid)
			}
			s.wait(time.Hour)
			s.expect("the GPU stays reserved", func() bool { return s.slaveOf(s.gpu) != nil && s.is(api.StateRevoking)() })
			s.change(func() { s.procs = nil })
			s.wait(reconcile.WaitPoll)
			s.expect("the GPU is free", s.empty)
		})
	}
}

func TestTwoRequestsRaceForThreeOfFour(t *testing.T) {
	for range 200 {
		synctest.Test(t, func(t *testing.T) {
			d := newDaemon(t)
			targets := []target.Target{d.createPod(pod{name: "a"}).target("main"), d.createPod(pod{name: "b"}).target("main")}
			errs := make(chan error)
			for _, c := range targets {
				go func() {
					_, err := d.m.Attach(t.Context(), attachTo(c, 3, false))
					errs <- err
				}()
			}
			first, second := <-errs, <-errs
			if (first == nil) == (second == nil) || !errors.Is(errors.Join(first, second), api.ErrInsufficient) || len(d.slaves) != 3 {
				t.Fatalf("errors %v and %v, with %d slave pods; want one whole winner", first, second, len(d.slaves))
			}
		})
	}
}
