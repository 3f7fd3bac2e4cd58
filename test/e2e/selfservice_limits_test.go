package e2e

import (
	"strings"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

func largeAnnotationRequestStopsBlockingTheQueue(s *scene) {
	ml := s.tenant("ml")
	job := s.pod("job", testnode.WithGPUs(free-1))
	big, small := s.pod("big", ml, asking("gpus=2")), s.pod("small", ml)
	s.awaitQueue(big)
	s.ask(small, "gpus=1")
	s.awaitGPUCount(small, 1)
	if w := s.awaitQueue(big)[0]; w.Blocking {
		s.Errorf("a later request was served while this one was blocking: %+v", w)
	}
	s.awaitEvent(big, "GPURequestWaiting", "place 1")
	if messages := strings.Join(s.toldTo(big, "GPURequestWaiting"), "\n"); strings.Contains(messages, job.Pod) {
		s.Errorf("a tenant's Event names a pod of another namespace: %s", messages)
	}

	s.DiscardPod(job.Namespace, job.Pod)
	s.awaitGPUCount(big, 2)
	s.giveBack(big, small)
}

func namespaceAtItsCapWaits(s *scene) {
	ml := s.tenant("ml")
	first := s.pod("first", ml, asking("gpus=2"))
	s.awaitGPUCount(first, 2)
	second := s.pod("second", ml, asking("gpus=2"))
	s.awaitEvent(second, "GPURequestWaiting", "namespace")
	if w := s.awaitQueue(second)[0]; w.Blocking {
		s.Errorf("the request blocks other namespaces: %+v", w)
	}
	s.must(s.doctor(second.Target()).has("pod-requests", api.CheckWarn, "waits for 2", "namespace"))
	other := s.pod("other", s.tenant("jhub"), asking("gpus=1"))
	s.awaitGPUCount(other, 1)
	s.wantAccess(second)

	s.ask(first, "gpus=1")
	s.awaitGPUCount(second, 2)
	s.giveBack(first, second, other)
}

func changingTheContainerAddsNoGPUs(s *scene) {
	main := s.pod("notebook", s.tenant("ml"), testnode.WithContainer("side"), asking("gpus=1"))
	side := s.container(main, "side")
	s.awaitEvent(main, "GPURequestRefused", "one of main, side")
	s.ask(main, "container=main")
	got := s.awaitGPUCount(main, 1)

	h := s.hold(main, "hold", device(got[0]))
	s.ask(main, "container=side", "gpus=2")
	s.awaitEvent(main, "GPURequestWaiting", "processes that hold it")
	s.wantOnly(main, got...)
	s.kill(h.pid)
	s.wantOnly(side, s.awaitGPUCount(side, 2)...)
	s.wantAccess(main)
	s.giveBack(main)
}

func unlabelledNamespaceMayOnlyReturnGPUs(s *scene) {
	c := s.pod("notebook", s.tenant("lab"), asking("gpus=1"))
	s.awaitEvent(c, "GPURequestRefused", "namespace lab may not ask")
	s.wantOnly(c)

	s.Exec("kubectl", "label", "namespace", "lab", "team=research")
	got := s.awaitGPUCount(c, 1)
	s.Exec("kubectl", "label", "namespace", "lab", "team-")
	s.awaitFound("self-service", "refused: 1")
	s.ask(c, "gpus=2")
	late := s.pod("late", s.tenant("lab"), asking("gpus=1"))
	s.awaitEvent(late, "GPURequestRefused", "namespace lab may not ask")
	s.wantOnly(c, got...)
	s.giveBack(c)
}
