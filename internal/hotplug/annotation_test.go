package hotplug

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

func (s scene) annotate(t *testing.T, c target.Target, count int, id string) *call {
	annotate := target.AnnotationRequest{Target: c, Count: count, RequestID: id, Terms: target.Terms{TTL: *span(time.Hour)}, NamespaceLimit: 3, Patience: time.Minute}
	return inBackground(t, func(ctx context.Context) (api.Result, error) { return s.m.ServeAnnotation(ctx, annotate) })
}

func TestAnAnnotation(t *testing.T) {
	running(t, "counts what was attached by hand, and never returns it", func(t *testing.T, s scene) {
		if got := s.annotate(t, s.c, 2, "").result.Attachments; len(got) != 1 || got[0].Source != api.SourceAnnotation {
			t.Fatalf("got %+v", got)
		}
		s.annotate(t, s.c, 0, "")
		s.expect("only the operator's stays", func() bool { return s.has(1)() && s.open() && len(s.m.AnnotatedPods()) == 0 })
	})
	running(t, "is served once for a count and a request ID", func(t *testing.T, s scene) {
		s.annotate(t, s.c, 2, "")
		s.wait(50 * time.Minute)
		s.expect("another ID renews", s.annotate(t, s.c, 2, "1").served)
		s.wait(59 * time.Minute)
		s.expect("it has been renewed", s.has(2))
		s.wait(2 * time.Minute)
		s.annotate(t, s.c, 2, "1")
		s.expect("what the lease took stays away", s.has(1))
		s.annotate(t, s.c, 2, "2")
		s.expect("another ID asks again", s.has(2))
	})
	running(t, "does not make up for what is taken while it waits", func(t *testing.T, s scene) {
		s.change(func() { s.createPod(pod{name: "job", own: s.gpus[1:]}) })
		c := s.annotate(t, s.c, 2, "")
		s.done(s.m.Detach(t.Context(), api.DetachRequest{All: true}))
		s.endJob("job")
		s.expect("it gets the one that it lacked", func() bool { return c.served() && s.has(1)() })
	})
	running(t, "follows its container", func(t *testing.T, s scene) {
		var two *pod
		s.change(func() { two = s.createPod(pod{name: "two", containers: []string{"main", "side"}}) })
		s.annotate(t, two.target("main"), 1, "")
		s.annotate(t, two.target("side"), 1, "1")
		s.expect("the pod has one", func() bool {
			return len(s.counted(two.target("main"))) == 0 && len(s.counted(two.target("side"))) == 1
		})
	})
	running(t, "waits for its namespace's limit, and holds nobody up", func(t *testing.T, s scene) {
		c := s.annotate(t, s.newPod("b"), 3, "")
		if q := s.allocator.Queue(); !c.waits() || q[0].Blocking || !strings.Contains(q[0].Reason, "may have 3") {
			t.Fatalf("the queue is %+v", q)
		}
		s.attach(s.c, 1, false)
		s.done(s.m.Detach(t.Context(), api.DetachRequest{All: true}))
		s.wait(time.Second)
		s.expect("it is served", c.served)
	})
	running(t, "keeps its turn under its namespace's limit", func(t *testing.T, s scene) {
		large, small := s.annotate(t, s.newPod("large"), 3, ""), s.annotate(t, s.newPod("small"), 1, "")
		s.wait(58 * time.Second)
		s.expect("both wait", func() bool { return large.waits() && small.waits() })
		s.wait(3 * time.Second)
		s.expect("it is passed in the end", func() bool { return large.waits() && small.served() })
	})
	running(t, "gets no more while its pod holds one that was taken back", func(t *testing.T, s scene) {
		c := s.newPod("b")
		gpu := s.world.gpu(s.annotate(t, c, 1, "").result.Attachments[0].GPU.UUID)
		s.change(func() { s.hold(c, gpu, proc{inSidecar: true}) })
		s.wait(61 * time.Minute)
		again := s.annotate(t, c, 1, "1")
		s.expect("it waits", again.waits)
		s.change(func() { s.procs = nil })
		s.wait(2 * time.Second)
		s.expect("it is served", again.served)
	})
	running(t, "is not taken back while its GPU may return from a move", func(t *testing.T, s scene) {
		s.c = s.newPod("b")
		s.gpu = s.world.gpu(s.annotate(t, s.c, 1, "").result.Attachments[0].GPU.UUID)
		s.forceMove(t, s.newPod("c"), proc{ignoresTerm: true})
		wantError(t, s.annotate(t, s.c, 0, "").err, api.ErrUnavailable, "being moved")
	})
	running(t, "keeps no receipt of a detach", func(t *testing.T, s scene) {
		s.annotate(t, s.c, 2, "")
		before := len(s.ledger.View().Receipts)
		s.annotate(t, s.c, 1, "")
		s.expect("the GPU has gone without one", func() bool { return len(s.list()) == 1 && len(s.ledger.View().Receipts) == before })
	})
	running(t, "does not push out an operator's receipt", func(t *testing.T, s scene) {
		kept := s.stored().Receipts[0].Request
		for i := range 2*ledger.MaxReceipts + 2 {
			s.annotate(t, s.c, 1+i%2, "")
		}
		if receipts := s.stored().Receipts; len(receipts) != ledger.MaxReceipts || receipts[0].Request != kept {
			t.Errorf("of %d receipts, the first is %+v", len(receipts), receipts[0])
		}
	})
	full(t, "asks seldom about pods that keep crashing", func(t *testing.T, s scene) {
		c := s.newPod("b")
		waiting := s.annotate(t, c, 1, "")
		s.change(func() { s.stop(s.pods["job1"].target("main")) })
		s.wait((10 * time.Second))
		for _, crash := range []func(){func() {}, func() { s.stop(c) }} {
			s.change(func() { crash(); s.podReads = 0 })
			s.wait(time.Minute)
			s.expect("far fewer reads than polls", func() bool { return waiting.waits() && s.podReads > 0 && s.podReads < 30 })
		}
	})
	full(t, "blocks for a time, and names no other tenant", func(t *testing.T, s scene) {
		large, small := s.annotate(t, s.newPod("large"), 2, ""), s.queueUp(t, "small", 1)
		s.endJob("job1")
		s.wait(58 * time.Second)
		s.expect("both wait", func() bool { return small.waits() && !strings.Contains(s.allocator.Queue()[0].Reason, "job") })
		s.wait(2 * time.Second)
		s.expect("it is passed, and waits on", func() bool { return small.served() && large.waits() })
	})
}

func TestAnAnnotationIsRememberedUntilAReboot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := scene{daemon: newDaemon(t)}
		s.c = s.newPod("nb")
		s.annotate(t, s.c, 1, "")
		s.done(s.m.Detach(t.Context(), api.DetachRequest{All: true}))
		s.restart()
		s.annotate(t, s.c, 1, "")
		s.expect("a restart brings nothing back", s.empty)
		s.reboot()
		s.restart()
		s.annotate(t, s.c, 1, "")
		s.expect("a reboot does", s.has(1))
	})
}
