package hotplug

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

func priority(value int32) target.Priority {
	return target.Priority{OfPod: true, Class: fmt.Sprint("class-", value), Value: value, Preempts: true}
}

// ask has a new pod of some priority ask for GPUs.
func (s scene) ask(t *testing.T, name string, value int32, count int, wait time.Duration) *call {
	to := s.newPod(name)
	s.change(func() { s.pods[name].priority = priority(value) })
	req := attachTo(to, count, false)
	req.Wait = api.Duration(wait)
	return inBackground(t, func(ctx context.Context) (api.Result, error) { return s.m.Attach(ctx, req) })
}

func (s scene) expectPlaceholders(pending, admitted int) {
	s.t.Helper()
	s.expect(fmt.Sprintf("%d placeholders are pending and %d have a GPU", pending, admitted), func() bool {
		all := s.placeholders()
		return len(all) == pending+admitted && len(where(all, func(p *slave) bool { return p.Admitted })) == admitted
	})
}

func TestPlaceholders(t *testing.T) {
	full(t, "hold each freed GPU until the request has enough", func(t *testing.T, s scene) {
		c := s.queueUp(t, "large", 2)
		s.wait(time.Minute)
		s.expectPlaceholders(2, 0)
		s.endJob("job1")
		s.expectPlaceholders(1, 1)
		s.expect("no ordinary pod can have the GPU", func() bool { return len(s.free()) == 0 })
		s.endJob("job2")
		s.expect("it got the placeholders, and no other pod was created", func() bool { return c.served() && s.creates == 1 && s.placeholderCreates == 2 })
		s.expectPlaceholders(0, 0)
	})
	full(t, "go when the request leaves", func(t *testing.T, s scene) {
		c := s.queueUp(t, "large", 2)
		s.endJob("job1")
		c.cancel()
		s.wait(time.Millisecond)
		s.expectPlaceholders(0, 0)
	})
	full(t, "are no more than the node has GPUs", func(t *testing.T, s scene) {
		for _, name := range []string{"a", "b", "c", "d", "e", "f"} {
			s.queueUp(t, name, 1)
		}
		s.expectPlaceholders(4, 0)
	})
	full(t, "let go of a GPU on a cordoned node", func(t *testing.T, s scene) {
		s.queueUp(t, "large", 2)
		s.change(func() { s.cordoned = true })
		s.endJob("job1")
		s.wait(time.Minute)
		s.expectPlaceholders(0, 0)
	})
	full(t, "include a slave pod that is released, so that the scheduler never sees its GPU as free", func(t *testing.T, s scene) {
		old, c := s.list()[0], s.queueUp(t, "next", 1)
		s.done(s.m.Detach(t.Context(), api.DetachRequest{Namespace: "ml", Pod: "nb"}))
		s.wait(time.Millisecond)
		s.expect("it has the same slave pod", func() bool { return c.served() && c.result.Attachments[0].SlavePod == old.SlavePod })
		s.expectPlaceholders(0, 0)
	})
	full(t, "are not made of a slave pod of another priority", func(t *testing.T, s scene) {
		old, c := s.list()[0], s.ask(t, "next", 5, 1, time.Hour)
		s.done(s.m.Detach(t.Context(), api.DetachRequest{Namespace: "ml", Pod: "nb"}))
		s.wait(time.Millisecond)
		s.expect("its slave pod has its priority", func() bool {
			return c.served() && s.slaves[old.SlavePod] == nil && s.slaves[c.result.Attachments[0].SlavePod].PriorityClass == "class-5"
		})
	})
}

func TestPriorities(t *testing.T) {
	full(t, "a later request of higher priority goes first", func(t *testing.T, s scene) {
		low, high := s.ask(t, "low", 1, 1, time.Hour), s.ask(t, "high", 9, 1, time.Hour)
		s.endJob("job1")
		s.expect("only the higher is served", func() bool { return high.served() && low.waits() })
	})
	full(t, "a request gets the GPU that a placeholder of lower priority holds", func(t *testing.T, s scene) {
		low := s.ask(t, "low", 1, 2, time.Hour)
		s.endJob("job1")
		high := s.ask(t, "high", 9, 1, 0)
		s.expect("it has a slave pod of its own priority", func() bool {
			return high.served() && low.waits() && s.slaves[high.result.Attachments[0].SlavePod].PriorityClass == "class-9"
		})
	})
	full(t, "a request without a wait waits only for a preemption that can succeed", func(t *testing.T, s scene) {
		s.change(func() { s.pods["job1"].priority, s.pods["job2"].priority = priority(1), priority(5) })
		wantError(t, s.ask(t, "large", 5, 2, 0).err, api.ErrInsufficient, "0 of this node's 4")
		s.expect("nothing was preempted in vain", func() bool { return s.placeholderCreates == 0 })
		c := s.ask(t, "small", 5, 1, 0)
		s.wait(podGrace)
		s.endJob("job1")
		s.expect("it is served", c.served)
		c = s.ask(t, "unlucky", 9, 1, 0)
		s.wait(2 * podGrace)
		wantError(t, c.err, api.ErrInsufficient, "in vain")
	})
}

func TestQuota(t *testing.T) {
	running(t, "refuses before any slave pod exists", func(t *testing.T, s scene) {
		s.change(func() { s.quota = 2 })
		_, err := s.m.Attach(t.Context(), attachTo(s.c, 2, false))
		wantError(t, err, api.ErrDenied, "ResourceQuota gpus")
		dryRun := attachTo(s.c, 2, false)
		dryRun.DryRun = true
		_, err = s.m.Attach(t.Context(), dryRun)
		wantError(t, err, api.ErrDenied, "ResourceQuota gpus")
		s.expect("nothing is left", func() bool { return s.creates == 1 && len(s.acquired) == 0 })
	})
	full(t, "makes a request wait without holding a GPU", func(t *testing.T, s scene) {
		s.change(func() { s.quota = 1 })
		c := s.queueUp(t, "over", 1)
		s.endJob("job1")
		s.expect("it waits for the quota", func() bool {
			return c.waits() && s.placeholderCreates == 0 && slices.ContainsFunc(s.allocator.Queue(), func(w api.Waiter) bool {
				return strings.Contains(w.Reason, "ResourceQuota gpus") && !w.Blocking
			})
		})
		s.change(func() { s.quota = 2 })
		s.wait(time.Second)
		s.expect("it is served", c.served)
		c = s.queueUp(t, "late", 1)
		s.wait(10 * time.Minute)
		wantError(t, c.err, api.ErrDenied, "in vain: ResourceQuota gpus")
	})
	running(t, "caps a move into another namespace, and not one within", func(t *testing.T, s scene) {
		var away target.Target
		s.change(func() { s.quota, away = 1, s.createPod(pod{namespace: "other", name: "away"}).target("main") })
		s.attach(away, 1, false)
		_, err := s.m.Move(t.Context(), moveFrom(s.c, away))
		wantError(t, err, api.ErrDenied, "nothing was moved: ResourceQuota gpus")
		s.done(s.m.Move(t.Context(), moveFrom(s.c, s.newPod("near"))))
	})
}
