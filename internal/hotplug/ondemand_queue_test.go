package hotplug

import (
	"strings"
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podapi"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

func TestOnDemandQueue(t *testing.T) {
	onDemand(t, "many programs share one place and one attach", func(t *testing.T, n *podNode) {
		n.leaveFree(2)
		first, c := n.cuda(n.newPod("first"), 2), n.newPod("torchrun")
		var ranks []*program
		for range 32 {
			ranks = append(ranks, n.connect(c, useRequest(0, time.Hour), true))
		}
		n.wait(time.Second)
		n.expect("the container has one place", func() bool { return len(n.allocator.Queue()) == 1 })
		first.exit()
		n.expect("there was one attach for each container", func() bool { return n.creates == 2 && len(n.slaves) == 4 })
		for _, p := range ranks {
			n.expectGPUs(c, 2)
			p.expectTold("at place 1").expectRunning(2).exit()
			n.wait(releaseAfter)
		}
		n.expectGPUs(c, 0)
	})
	onDemand(t, "all programs of a container learn that the wait was in vain", func(t *testing.T, n *podNode) {
		n.leaveFree(0)
		c := n.newPod("torchrun")
		var ranks []*program
		for range 32 {
			ranks = append(ranks, n.send(c, useRequest(1, time.Minute)))
		}
		n.wait(time.Minute - time.Second)
		ranks[0].expectWaiting()
		n.wait(time.Second)
		for _, p := range ranks {
			p.expectError(api.ErrInsufficient, "no GPU became free")
		}
	})
	onDemand(t, "the container's next program takes over the place of one that leaves", func(t *testing.T, n *podNode) {
		n.leaveFree(1)
		runner := n.cuda(n.newPod("runner"), 1)
		interrupted, later := n.cuda(n.newPod("early"), 1), n.cuda(n.newPod("later"), 1)
		interrupted.exit()
		again := n.cuda(interrupted.c, 1).expectTold("at place 1")
		runner.exit()
		again.expectRunning(1)
		later.expectWaiting()
	})
	for _, length := range []time.Duration{10 * time.Millisecond, 10 * time.Second} {
		onDemand(t, "loops of programs that run for "+length.String()+" take turns", func(t *testing.T, n *podNode) {
			n.leaveFree(1)
			runs := make([]int, 3)
			for i, name := range []string{"a", "b", "c"} {
				c := n.newPod(name)
				n.tasks.Go(func() {
					for n.serving.Err() == nil {
						p := n.connect(c, useRequest(1, time.Hour), true)
						<-p.answered
						select {
						case <-n.serving.Done():
						case <-time.After(length):
						}
						n.mu.Lock()
						runs[i] += len(p.procs)
						n.mu.Unlock()
						p.end()
					}
				})
			}
			n.wait(6 * length)
			outsider := n.cuda(n.newPod("outsider"), 1)
			n.wait(3 * length)
			outsider.expectRunning(1)
			n.expect("each loop has had its turns", func() bool { return min(runs[0], runs[1], runs[2]) >= 2 && max(runs[0], runs[1], runs[2]) <= 3 })
		})
	}
	onDemand(t, "two containers that each have half of what they wait for do not block each other", func(t *testing.T, n *podNode) {
		n.leaveFree(2)
		smallA, smallB := n.cuda(n.newPod("a"), 1), n.cuda(n.newPod("b"), 1)
		largeA, largeB := n.cuda(smallA.c, 2), n.cuda(smallB.c, 2)
		smallA.exit()
		smallB.exit()
		n.wait(2 * time.Second)
		largeA.expectRunning(2).exit()
		largeB.expectRunning(2)
	})
	onDemand(t, "a request for two GPUs holds up others only for the patience", func(t *testing.T, n *podNode) {
		n.leaveFree(2)
		runner := n.cuda(n.newPod("runner"), 1)
		large, small := n.cuda(n.newPod("large"), 2), n.cuda(n.newPod("small"), 1)
		n.wait(patience - time.Second)
		small.expectWaiting().expectTold("at place 2")
		n.wait(2 * time.Second)
		small.expectRunning(1).exit()
		runner.exit()
		large.expectRunning(2)
	})
}

func TestOnDemandLimits(t *testing.T) {
	onDemand(t, "a request is cut to the container's limit, and refused above the node's", func(t *testing.T, n *podNode) {
		c := n.newPod("nb")
		n.send(c, podapi.Request{Method: podapi.MethodAttach, Count: 3}).expectError(api.ErrDenied, "limit of gpuhotplug.io/on-demand is 2")
		if why := n.service.Explain(c.PodUID); len(why) != 1 || !strings.Contains(why[0], "is 2") {
			t.Errorf("after the refusal, doctor would say %q", why)
		}
		n.cuda(c, 3).expectRunning(2)
		if why := n.service.Explain(c.PodUID); why != nil {
			t.Errorf("after a success, doctor would say %q", why)
		}
		n.configure(func(c *config.Config) { c.SelfService.MaxPerPod = 1 })
		n.cuda(n.newPod("other"), 0).expectError(api.ErrDenied, "at most 1 GPUs")
	})
	onDemand(t, "the containers of a pod share its cap", func(t *testing.T, n *podNode) {
		var both *pod
		n.change(func() { both = n.createPod(pod{name: "nb", containers: []string{"main", "side"}}) })
		first := n.cuda(both.target("main"), 2)
		second := n.cuda(both.target("side"), 1).expectWaiting()
		n.cuda(n.newPod("other"), 2).expectRunning(2)
		first.exit()
		second.expectRunning(1)
	})
	onDemand(t, "the pods of a namespace share its cap", func(t *testing.T, n *podNode) {
		n.configure(func(c *config.Config) { c.SelfService.MaxPerNamespace = 2 })
		first := n.cuda(n.newPod("first"), 2)
		second := n.cuda(n.newPod("second"), 1).expectWaiting()
		stranger := n.cuda(n.podIn("web", "stranger"), 1).expectRunning(1)
		stranger.exit()
		n.expectGPUs(stranger.c, 1) // its GPU would not help the waiter
		first.exit()
		second.expectRunning(1)
	})
	onDemand(t, "the Event of a request that a cap has stopped names that cap", func(t *testing.T, n *podNode) {
		n.configure(func(c *config.Config) { c.SelfService.MaxPerNamespace = 1 })
		n.cuda(n.newPod("first"), 1).expectRunning(1)
		for _, wait := range []time.Duration{0, time.Minute} {
			_, err := n.m.ServePod(t.Context(), target.PodRequest{Target: n.newPod("second"), Count: 1, Wait: wait, NamespaceLimit: 1})
			wantError(t, err, api.ErrInsufficient, "may have 1")
		}
		n.expect("both Events say so", func() bool {
			told := n.messagesOf("GPUAttachFailed")
			return len(told) == 2 && told[0] == told[1] && strings.Contains(told[0], "namespace ml has 1 hot-plugged GPU")
		})
	})
	onDemand(t, "a container that keeps attaching and detaching is slowed down alone", func(t *testing.T, n *podNode) {
		noisy := n.newPod("noisy")
		for end := time.Now().Add(time.Minute); time.Now().Before(end); {
			<-n.keep(noisy, 0).answered
			<-n.giveBack(noisy, false).answered
		}
		n.expect("it has had at most one change a second, and a burst", func() bool { return n.creates > 10 && 2*n.creates <= 60+10 })
		for range 5 {
			n.giveBack(noisy, false)
		}
		n.keep(noisy, 0).expectError(api.ErrDenied, "too often")
		n.statusOf(noisy).expectOK()
		n.cuda(n.newPod("quiet"), 1).expectRunning(1)
	})
	onDemand(t, "programs of a container that has its GPU cost no call", func(t *testing.T, n *podNode) {
		c := n.newPod("nb")
		n.cuda(c, 1)
		n.wait(time.Second)
		var before int
		calls := func() int { return n.podReads + n.kubeletCalls + n.driverCalls + n.inspections }
		n.change(func() { before = calls() })
		for range 100 {
			n.cuda(c, 1).expectRunning(1).exit()
		}
		n.expect("no dependency was called", func() bool { return calls() == before })
	})
	onDemand(t, "no reply names another tenant", func(t *testing.T, n *podNode) {
		n.change(func() { n.advice = []api.Warning{{Code: api.WarnNotEnforced, Message: "secret-job can open it too"}} })
		hog, c := n.leaveFree(0), n.newPod("nb")
		n.cuda(n.podIn("secret-team", "secret-waiter"), 2)
		programs := []*program{n.send(c, useRequest(1, 0)), n.send(c, useRequest(1, time.Minute)), n.statusOf(c).expectTold(`"place":2`)}
		n.wait(time.Minute)
		programs[0].expectError(api.ErrInsufficient, "")
		programs[1].expectError(api.ErrInsufficient, "")

		// A slave pod that has moved keeps the name that its first pod gave it.
		move := moveFrom(hog, c)
		move.GPUs = uuids(n.gpus[:1])
		n.done(n.m.Move(t.Context(), move))
		user := n.cuda(c, 1).expectRunning(1)
		n.change(func() { n.evict(n.slaveOf(n.gpus[0])) })
		n.wait(time.Minute)
		programs = append(programs, user.expectTold("is taken back"), n.statusOf(c))

		n.done(n.m.Detach(t.Context(), api.DetachRequest{Namespace: hog.Namespace, Pod: hog.Pod}))
		for _, p := range append(programs, n.cuda(c, 1).expectRunning(1)) {
			if heard := p.heard(); strings.Contains(heard, "secret") || strings.Contains(heard, "slave-") {
				t.Errorf("the tenant has heard: %s", heard)
			}
		}
	})
}
