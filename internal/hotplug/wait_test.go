package hotplug

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/allocate"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// call is a request in the background.
type call struct {
	c      target.Target
	cancel func()
	over   chan struct{}
	result api.Result
	err    error
}

func inBackground(t *testing.T, request func(context.Context) (api.Result, error)) *call {
	ctx, cancel := context.WithCancel(t.Context())
	c := &call{cancel: cancel, over: make(chan struct{})}
	go func() {
		defer close(c.over)
		c.result, c.err = request(ctx)
	}()
	synctest.Wait()
	time.Sleep(time.Millisecond) // the next one comes later
	return c
}

func (c *call) waits() bool {
	select {
	case <-c.over:
		return false
	default:
		return true
	}
}

func (c *call) served() bool { return !c.waits() && c.err == nil && len(c.result.Attachments) > 0 }

func (s scene) newPod(name string) (c target.Target) {
	s.change(func() { c = s.createPod(pod{name: name}).target("main") })
	return c
}

// queueUp has a new pod ask for GPUs, and wait for ten minutes.
func (s scene) queueUp(t *testing.T, name string, count int, named ...string) *call {
	to := s.newPod(name)
	req := attachTo(to, count, false)
	if req.Wait = *span(10 * time.Minute); named != nil {
		req.Count, req.GPUs = nil, named
	}
	c := inBackground(t, func(ctx context.Context) (api.Result, error) { return s.m.Attach(ctx, req) })
	c.c = to
	return c
}

// full is running, with the other three GPUs in the ordinary pods job1 to job3.
func full(t *testing.T, name string, play func(*testing.T, scene)) {
	running(t, name, func(t *testing.T, s scene) {
		for i := 1; i <= 3; i++ {
			s.change(func() { s.createPod(pod{name: fmt.Sprint("job", i), own: s.gpus[i : i+1]}) })
		}
		play(t, s)
	})
}

// endJob ends an ordinary pod, unannounced, and lets the second pass within which a waiter is to be served.
func (s scene) endJob(job string) {
	s.change(func() {
		s.pods[job].finished = true
		s.running(s.pods[job].target("main")).alive = false
		if len(s.placeholders()) > 0 { // the scheduler binds one, and the watch reports that
			s.announce()
		}
	})
	s.wait(time.Second)
}

func TestTheQueue(t *testing.T) {
	full(t, "serves in order, and attaches no part", func(t *testing.T, s scene) {
		large, small := s.queueUp(t, "large", 2), s.queueUp(t, "small", 1)
		s.endJob("job1")
		s.expect("the free GPU is kept, and not attached", func() bool { return large.waits() && small.waits() && len(s.list()) == 1 })
		if q := s.allocator.Queue(); len(q) != 2 || q[0].Pod != "large" || q[1].Place != 2 || !strings.Contains(q[1].Reason, "kept for 1 earlier request") {
			t.Errorf("the queue is %+v", q)
		}
		_, err := s.m.Attach(t.Context(), attachTo(s.c, 1, false))
		wantError(t, err, api.ErrInsufficient, "kept for 2 earlier requests")
		s.endJob("job2")
		s.expect("the first is served", func() bool { return large.served() && small.waits() })
		s.done(s.m.Detach(t.Context(), api.DetachRequest{Namespace: "ml", Pod: "nb"}))
		synctest.Wait()
		s.expect("the second is served at once, and nothing is left", func() bool { return small.served() && len(s.allocator.Queue())+len(s.ledger.View().Queue) == 0 })
	})
	full(t, "keeps only a named GPU for who named it", func(t *testing.T, s scene) {
		picky, anyGPU := s.queueUp(t, "picky", 0, "1", "3"), s.queueUp(t, "any", 1)
		s.endJob("job1")
		s.expect("GPU 1 is kept", anyGPU.waits)
		s.endJob("job2")
		s.expect("GPU 2 goes to the later one", func() bool { return anyGPU.served() && anyGPU.result.Attachments[0].GPU.Index == 2 })
		s.endJob("job3")
		s.expect("the first is served", picky.served)
	})
	full(t, "sees a finished pod that an old kubelet lists", func(t *testing.T, s scene) {
		c := s.queueUp(t, "a", 1)
		allocations, _ := s.Allocations(t.Context())
		s.change(func() { s.finished = allocations[1:2] })
		s.endJob("job1")
		s.expect("it is served", c.served)
	})
	full(t, "refuses at once more than the node has", func(t *testing.T, s scene) {
		wantError(t, s.queueUp(t, "a", 5).err, api.ErrInsufficient, "only 4 healthy GPUs")
		req := scaleTo(s.c, 5)
		req.Wait = *span(time.Hour)
		wantError(t, inBackground(t, func(ctx context.Context) (api.Result, error) { return s.m.Scale(ctx, req) }).err, api.ErrInsufficient, "asked for 5")
	})
	full(t, "runs out of time", func(t *testing.T, s scene) {
		c := s.queueUp(t, "a", 1)
		s.wait(10*time.Minute - time.Second)
		s.expect("it waits", c.waits)
		s.wait(time.Second)
		wantError(t, c.err, api.ErrInsufficient, "waited for 10m0s in vain: asked for 1, but 0 of this node's 4")
	})
	full(t, "is paused by a cordon", func(t *testing.T, s scene) {
		s.change(func() { s.cordoned = true })
		c := s.queueUp(t, "a", 1)
		s.endJob("job1")
		s.wait(time.Minute)
		s.expect("it waits for that", func() bool { return c.waits() && strings.Contains(s.allocator.Queue()[0].Reason, "cordoned") })
		s.change(func() { s.cordoned = false })
		s.wait(allocate.CordonPoll + allocate.PollInterval)
		s.expect("it is served", c.served)
	})
	for name, leave := range map[string]func(scene, *call){
		"its caller leaves":        func(_ scene, c *call) { c.cancel() },
		"its pod ends":             func(s scene, _ *call) { s.deletePod("large") },
		"its pod is replaced":      func(s scene, _ *call) { s.createPod(pod{name: "large"}) },
		"its container stays down": func(s scene, c *call) { s.stop(c.c) },
	} {
		full(t, "moves on when "+name, func(t *testing.T, s scene) {
			large, small := s.queueUp(t, "large", 3), s.queueUp(t, "small", 1)
			s.endJob("job1")
			s.change(func() { leave(s, large) })
			s.wait(time.Second)
			s.expect("the next is served", func() bool { return small.served() && large.waits() == strings.Contains(name, "container") })
		})
	}
	full(t, "waits out a dependency that is down", func(t *testing.T, s scene) {
		c := s.queueUp(t, "a", 1)
		s.change(func() { s.down[apiServer] = true })
		s.endJob("job1")
		s.wait(time.Minute)
		s.change(func() { clear(s.down) })
		s.wait(allocate.RetryLimit + allocate.PollInterval)
		s.expect("it is served", c.served)
	})
	for failure, holdsGPUs := range map[error]bool{
		api.Errorf(api.ErrUnavailable, "the runtime is down"):        true,
		api.Errorf(api.ErrInsufficient, "%w", reserve.ErrNotInClass): false,
		api.Errorf(api.ErrNotFound, "the container has stopped"):     false,
	} {
		running(t, "decides at once whether a failed attempt holds GPUs: "+failure.Error(), func(t *testing.T, s scene) {
			first := allocate.Request{ID: "first", Target: s.newPod("first"), Count: 3, Wait: time.Hour, Arrived: ledger.Uptime(s.uptime())}
			ctx, ticket, leave, err := s.allocator.Enqueue(t.Context(), first)
			if err == nil {
				defer leave(nil)
				_, err = ticket.Allocate(ctx, func(context.Context) error { return failure })
			}
			wantError(t, err, api.AsError(failure).Kind, failure.Error())
			s.wait(time.Millisecond)
			if result, err := s.m.Attach(t.Context(), attachTo(s.c, 1, false)); holdsGPUs {
				wantError(t, err, api.ErrInsufficient, "kept for 1 earlier request")
			} else {
				s.done(result, err)
			}
		})
	}
	full(t, "is only named by a dry run", func(t *testing.T, s scene) {
		req := attachTo(s.c, 1, false)
		req.Wait, req.DryRun = *span(time.Hour), true
		if result, err := s.m.Attach(t.Context(), req); err != nil || len(result.Warnings) != 1 || result.Warnings[0].Code != api.WarnWouldWait {
			t.Errorf("got %+v, %v", result, err)
		}
	})
}

func TestTheQueueKeepsItsOrderOverARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := scene{daemon: newDaemon(t)}
		s.createPod(pod{name: "job1", own: s.gpus[:1]})
		s.createPod(pod{name: "job2", own: s.gpus[1:]})
		ask := func(name string) *call {
			req := api.AttachRequest{Namespace: "ml", Pod: name, Wait: *span(time.Minute), RequestID: name}
			return inBackground(t, func(ctx context.Context) (api.Result, error) { return s.m.Attach(ctx, req) })
		}
		s.newPod("first")
		s.newPod("second")
		first, second := ask("first"), ask("second")
		first.cancel()
		second.cancel()
		s.wait(30 * time.Second)
		s.endJob("job1")
		_ = s.ledger.Sync()
		s.restart()

		second = ask("second")
		s.wait(time.Second)
		first = ask("first")
		s.expect("the first keeps its turn", func() bool { return first.served() && second.waits() })
		s.wait(30 * time.Second)
		wantError(t, second.err, api.ErrInsufficient, "in vain")
	})
}
