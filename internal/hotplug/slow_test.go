package hotplug

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/allocate"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reconcile"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

// slowly runs play, and afterwards lets the slow calls that are in flight end.
func (s scene) slowly(part string, delay time.Duration, play func()) {
	s.change(func() { s.slow[part] = delay })
	defer s.wait(2 * delay)
	defer s.change(func() { clear(s.slow) })
	play()
}

func (s scene) attachInBackground(t *testing.T, req api.AttachRequest) *call {
	return inBackground(t, func(ctx context.Context) (api.Result, error) { return s.m.Attach(ctx, req) })
}

func TestRevocationWaitsForNoDependency(t *testing.T) {
	for _, part := range []string{disk, apiServer, kubelet, runtime, driver, procfs} {
		for cause, end := range map[string]func(*testing.T, scene){
			"a force-delete": func(_ *testing.T, s scene) { s.change(func() { s.forceDelete(s.slaveOf(s.gpu)) }) },
			"a lease":        func(_ *testing.T, s scene) { s.wait(10 * time.Second) },
			"a forced detach": func(t *testing.T, s scene) {
				inBackground(t, func(ctx context.Context) (api.Result, error) {
					return s.m.Detach(ctx, api.DetachRequest{Namespace: "ml", Pod: "nb", GPUs: []string{s.gpu.UUID}, Force: true})
				})
			},
		} {
			withTerms(t, cause+" with a slow "+part, api.AttachRequest{TTL: span(10 * time.Second)}, func(t *testing.T, s scene) {
				s.change(func() { s.firstChoice, s.cordoned = 1, cause == "a force-delete" })
				s.slowly(part, 20*time.Second, func() {
					s.attachInBackground(t, attachTo(s.c, 1, false)) // it waits for the same dependency, for the same container
					end(t, s)
					s.expect("access has ended", func() bool { return !s.open() })
				})
			})
		}
	}
	running(t, "a holder is killed for another pod while the disk is slow", func(t *testing.T, s scene) {
		s.holder(proc{ignoresTerm: true})
		s.slowly(disk, 20*time.Second, func() {
			s.attachInBackground(t, attachTo(s.c, 1, false))
			s.change(func() { s.forceDelete(s.slaveOf(s.gpu)); s.createPod(pod{name: "rival", own: []device.GPU{s.gpu}}) })
			s.expect("the holder is gone", func() bool { return !s.held() })
		})
	})
}

func TestAGPUThatIsLostWhileItsGrantIsWrittenIsNotGiven(t *testing.T) {
	running(t, "with a slow disk", func(t *testing.T, s scene) {
		s.slowly(disk, 20*time.Second, func() {
			c := s.attachInBackground(t, attachTo(s.c, 1, false))
			s.change(func() { s.forceDelete(s.slaveOf(s.gpus[1])) })
			s.wait(2 * time.Minute) // the world fails the test if a GPU is allowed without a reservation
			wantError(t, c.err, api.ErrUnavailable, "revoked while it was being granted")
		})
	})
}

func TestNothingIsKilledOnAGuess(t *testing.T) {
	withTerms(t, "a process that cannot be inspected", api.AttachRequest{TTL: span(time.Minute)}, func(_ *testing.T, s scene) {
		s.holder(proc{opaque: true})
		s.wait(time.Hour)
		s.expect("the GPU stays reserved", func() bool { return !s.open() && s.signals == 0 && len(s.slaves) == 1 })
		s.change(func() { s.procs[0].opaque, s.procs[0].gpu = false, device.GPU{Files: []device.File{{}}} })
		s.wait(reconcile.ResyncInterval)
		s.expect("it is released once the process turns out to hold nothing", func() bool { return s.empty() && s.signals == 0 })
	})
	compute := api.AttachRequest{Idle: span(time.Minute), IdlePolicy: api.IdleCompute}
	for why, start := range map[string]func(scene){
		"main process":           func(s scene) { s.hold(s.c, s.gpu, proc{}).pid = s.running(s.c).ref.PID },
		"without a CUDA context": func(s scene) { s.hold(s.c, s.gpu, proc{monitor: true}) },
	} {
		withTerms(t, "an idle holder: "+why, compute, func(_ *testing.T, s scene) {
			s.change(func() { s.hold(s.c, s.gpu, proc{}); start(s); s.thoroughSearches = 0 })
			s.wait(time.Hour)
			s.expect("the GPU stays, with one Event that says why", func() bool {
				told := s.messagesOf("GPUIdleButHeld")
				return s.open() && s.signals == 0 && len(told) == 1 && strings.Contains(told[0], why) && !s.hasEvent("GPUIdle")
			})
			s.expect("sampling never makes a search that may freeze the pod", func() bool { return s.thoroughSearches == 0 })
		})
	}
	running(t, "the Node object is replaced", func(_ *testing.T, s scene) {
		old := s.list()[0].SlavePod
		s.holder(proc{})
		s.change(func() { s.nodeReplaced = true; s.evict(s.slaveOf(s.gpu)); s.window[s.gpu.UUID] = true })
		s.wait(5 * time.Second)
		s.expect("the holder has its GPU with a new slave pod", func() bool {
			return s.open() && s.signals == 0 && len(s.slaves) == 1 && s.slaves[old] == nil
		})
	})
}

func TestAWaitTimeHolds(t *testing.T) {
	for _, count := range []int{1, 3} { // beside the others, and behind them
		running(t, "while the scheduler is stalled", func(t *testing.T, s scene) {
			s.change(func() { s.scheduling = 10 * time.Second })
			s.attachInBackground(t, attachTo(s.newPod("a"), 1, false))
			s.attachInBackground(t, attachTo(s.newPod("b"), 1, false))
			req := attachTo(s.newPod("c"), count, false)
			req.Wait = *span(3 * time.Second)
			s.takes(3*time.Second, func() {
				_, err := s.m.Attach(t.Context(), req)
				wantError(t, err, api.ErrInsufficient, "waited for 3s")
			})
			s.wait(time.Minute)
			s.expect("only the others have GPUs", func() bool { return len(s.list()) == 3 && len(s.slaves) == 3 })
		})
	}
	for _, part := range []string{kubelet, driver} {
		running(t, "while an orphan waits for the "+part, func(t *testing.T, s scene) {
			req := scaleTo(s.newPod("b"), 1)
			req.Wait = *span(3 * time.Second)
			s.slowly(part, time.Minute, func() {
				s.change(func() {
					orphan := s.newSlave(reserve.Spec{Target: s.pods["b"].target("main"), Resource: reserve.Resource}, 1)
					orphan.Admitted, orphan.gpus = true, s.gpus[1:2]
				})
				s.takes(3*time.Second, func() {
					_, err := s.m.Scale(t.Context(), req)
					wantError(t, err, api.ErrUnavailable, "has not been finished or undone")
				})
			})
		})
	}
	for _, part := range []string{apiServer, kubelet, driver} {
		running(t, "while the "+part+" hangs", func(t *testing.T, s scene) {
			req := attachTo(s.c, 1, false)
			req.Wait = *span(3 * time.Second)
			s.slowly(part, time.Minute, func() {
				s.takes(3*time.Second, func() {
					_, err := s.m.Attach(t.Context(), req)
					wantError(t, err, api.ErrUnavailable, part)
				})
			})
		})
	}
}

func TestRequestsWithEnoughGPUsReserveAtTheSameTime(t *testing.T) {
	running(t, "three of them", func(t *testing.T, s scene) {
		s.change(func() { s.scheduling = 10 * time.Second })
		calls := []*call{s.attachInBackground(t, attachTo(s.c, 1, false)), s.attachInBackground(t, attachTo(s.c, 1, false)), s.attachInBackground(t, attachTo(s.newPod("b"), 1, false))}
		s.wait(10 * time.Second)
		s.expect("all are served after one delay", func() bool { return calls[0].served() && calls[1].served() && calls[2].served() })
	})
}

func TestARequestThatTheSchedulerRefusesWaitsQuietly(t *testing.T) {
	running(t, "until a pod ends", func(t *testing.T, s scene) {
		s.newPod("hog")
		s.change(func() { s.noRoom, s.creates = true, 0 })
		c := s.queueUp(t, "a", 1)
		s.wait(5 * time.Minute)
		s.expect("it has created one slave pod, and says what it waits for", func() bool {
			return c.waits() && s.creates == 1 && strings.Contains(s.allocator.Queue()[0].Reason, "Insufficient cpu")
		})
		s.change(func() { s.noRoom = false; s.deletePod("hog") })
		s.wait(2 * allocate.PollInterval)
		s.expect("it is served", c.served)
	})
	running(t, "also after a cordon", func(t *testing.T, s scene) {
		s.change(func() { s.noRoom, s.creates = true, 0 })
		c := s.queueUp(t, "a", 1)
		for _, cordoned := range []bool{true, false} {
			s.change(func() { s.cordoned = cordoned })
			s.wait(2 * time.Minute)
		}
		s.expect("it has created one slave pod", func() bool { return c.waits() && s.creates == 1 })
	})
	running(t, "or that only an unhealthy GPU could serve", func(t *testing.T, s scene) {
		s.change(func() { s.hung, s.creates = 2, 0; s.createPod(pod{name: "job", own: s.gpus[2:]}) })
		c := s.queueUp(t, "a", 1)
		s.wait(5 * time.Minute)
		s.expect("it has created no slave pod, and says what it waits for", func() bool {
			return c.waits() && s.creates == 0 && strings.Contains(s.allocator.Queue()[0].Reason, "does not answer the driver")
		})
	})
}

func TestAFinalizerBlocksOnlyItsOwnSlavePod(t *testing.T) {
	running(t, "of the same container", func(t *testing.T, s scene) {
		other := s.attach(s.c, 1, false)[0]
		s.change(func() { s.finalizers = []string{s.slaveOf(s.gpu).Name} })
		wantError(t, s.tryDetach(t, false), api.ErrUnavailable, "finalizer")
		s.done(s.m.Detach(t.Context(), api.DetachRequest{IDs: []string{other.ID}}))
		s.change(func() { s.finalizers = nil })
		s.wait(reconcile.RetryLimit)
		s.expect("both are released", s.empty)
	})
}

func TestAPodThatStillRunsKeepsItsAllocation(t *testing.T) {
	d := newDaemon(t)
	job := d.createPod(pod{name: "job"})
	job.finished = true // as the API server says of a successor with the same name
	d.finished = reserve.Allocations{{DeviceID: d.gpus[0].UUID, Namespace: "ml", Pod: "job"}}
	for _, want := range []api.GPUState{api.GPUAllocated, api.GPUFree} {
		if result, err := d.m.GPUs(t.Context()); err != nil || result.GPUs[0].State != want {
			t.Fatalf("got %+v, %v; want %s", result.GPUs[0], err, want)
		}
		d.finishPod(job)
	}
}

func TestEveryFailureOfADetachIsReported(t *testing.T) {
	running(t, "with two finalizers", func(t *testing.T, s scene) {
		names := []string{s.list()[0].SlavePod, s.attach(s.newPod("b"), 1, false)[0].SlavePod}
		s.change(func() { s.finalizers = names })
		_, err := s.m.Detach(t.Context(), api.DetachRequest{All: true})
		for _, name := range names {
			wantError(t, err, api.ErrUnavailable, name)
		}
	})
}
