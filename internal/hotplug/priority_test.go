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
	return target.Priority{FromTarget: true, Class: fmt.Sprint("class-", value), Value: value, Preempts: true}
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
	full(t, "do not keep a GPU from the next request while they are being deleted", func(t *testing.T, s scene) {
		c := s.queueUp(t, "large", 2)
		s.endJob("job1")
		s.change(func() { s.kubeletLag = 20 * time.Millisecond })
		c.cancel()
		s.wait(time.Millisecond)
		s.attach(s.c, 1, false)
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
	full(t, "get time in the scheduler's queue before a slave pod that they cannot use is deleted", func(t *testing.T, s scene) {
		old := s.list()[0]
		s.change(func() { s.slaves[old.SlavePod].Grace = time.Second })
		c := s.queueUp(t, "next", 1)
		inBackground(t, func(ctx context.Context) (api.Result, error) {
			return s.m.Detach(ctx, api.DetachRequest{Namespace: "ml", Pod: "nb"})
		})
		s.wait(time.Second)
		s.expect("access has ended, and the slave pod stays", func() bool { return len(s.openable(s.c)) == 0 && s.slaves[old.SlavePod] != nil })
		s.wait(time.Second)
		s.expect("the request is served", c.served)
	})
	full(t, "are replaced slowly while the kubelet refuses them", func(t *testing.T, s scene) {
		s.queueUp(t, "a", 1)
		for range 600 {
			s.change(func() {
				for _, p := range s.placeholders() {
					p.Ended = "Evicted: the node has disk pressure"
				}
				s.announce()
			})
			s.wait(100 * time.Millisecond)
		}
		s.expect("few were created", func() bool { return s.placeholderCreates > 2 && s.placeholderCreates < 10 })
	})
	full(t, "keep their GPUs while the kubelet does not answer", func(t *testing.T, s scene) {
		s.queueUp(t, "large", 2)
		s.endJob("job1")
		s.change(func() { s.down[kubelet] = true })
		s.wait(5 * time.Second)
		s.change(func() { clear(s.down) })
		s.wait(time.Second)
		s.expect("none was replaced", func() bool { return s.placeholderCreates == 2 })
		s.expectPlaceholders(1, 1)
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
		s.change(func() { s.pods["job2"].priority = priority(0) })
		low := s.ask(t, "low", 1, 2, time.Hour)
		s.endJob("job1")
		s.expectPlaceholders(1, 1)
		high := s.ask(t, "high", 9, 1, 0)
		s.expect("it has a slave pod of its own priority", func() bool {
			return high.served() && low.waits() && s.slaves[high.result.Attachments[0].SlavePod].PriorityClass == "class-9"
		})
	})
	full(t, "a waiting request preempts nothing until it can have all its GPUs", func(t *testing.T, s scene) {
		s.change(func() { s.pods["job1"].priority, s.pods["job2"].priority = priority(1), priority(5) })
		s.ask(t, "large", 5, 2, time.Hour)
		s.wait(time.Minute)
		s.expectPlaceholders(0, 0)
		s.endJob("job2")
		s.expectPlaceholders(1, 1)
	})
	full(t, "a request that is over its quota does not wait for a preemption", func(t *testing.T, s scene) {
		s.change(func() { s.pods["job1"].priority, s.quota = priority(1), 1 })
		wantError(t, s.ask(t, "over", 5, 1, 0).err, api.ErrDenied, "ResourceQuota gpus")
	})
	onDemand(t, "an unused on-demand GPU is taken before a pod is preempted", func(t *testing.T, n *podNode) {
		n.leaveFree(1)
		first, second := n.newPod("first"), n.newPod("second")
		n.change(func() { n.pods["first"].priority, n.pods["second"].priority = priority(5), priority(5) })
		n.cuda(first, 1).exit()
		n.change(func() { n.slow[procfs] = 50 * time.Millisecond })
		n.connect(second, useRequest(1, time.Hour), true)
		n.wait(2 * time.Second)
		n.expectGPUs(second, 1)
		n.expect("no placeholder was created", func() bool { return n.placeholderCreates == 0 })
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
	running(t, "refuses a request, and leaves nothing", func(t *testing.T, s scene) {
		s.change(func() { s.quota = 2 })
		_, err := s.m.Attach(t.Context(), attachTo(s.c, 2, false))
		wantError(t, err, api.ErrDenied, "ResourceQuota gpus")
		dryRun := attachTo(s.c, 2, false)
		dryRun.DryRun = true
		_, err = s.m.Attach(t.Context(), dryRun)
		wantError(t, err, api.ErrDenied, "ResourceQuota gpus")
		s.expect("nothing is left", func() bool { return len(s.slaves) == 1 && len(s.openable(s.c)) == 1 && len(s.acquired) == 0 })
		creates := s.creates
		wantError(t, s.ask(t, "preempting", 5, 2, 0).err, api.ErrDenied, "ResourceQuota gpus")
		s.expect("no slave pod could preempt", func() bool { return s.creates == creates })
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
