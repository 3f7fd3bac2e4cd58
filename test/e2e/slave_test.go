package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// When a GPU is reclaimed, its holders get the termination grace period of their own pod.
func evictedSlavePodReclaimsTheGPU(s *scene) {
	c := s.pod("target", func(pod *corev1.Pod) { pod.Spec.TerminationGracePeriodSeconds = new(int64(2)) })
	a := s.attach(c)[0]
	h := s.hold(c, "cling", device(a))
	s.awaitSlaveRunning(a)
	competitor := s.pendingRival()

	s.EvictPod(testnode.SlaveNamespace, a.SlavePod)
	s.measured("reclaim from a holder that ignores SIGTERM", s.Await("the slave pod releases the GPU", func() error {
		allocations, err := s.Allocations()
		if slices.Contains(allocations[a.GPU.UUID], testnode.SlaveNamespace+"/"+a.SlavePod) {
			return errors.New("the kubelet still lists the GPU for the slave pod")
		}
		return err
	}))
	s.wantEnded(h)
	s.must(s.granted(c))

	s.must(equal("the competing pod's access", lines(s.Probe(s.AwaitPod(competitor), device(a))), []string{"allowed"}))
	s.awaitOnly(c)
	s.awaitEvent(c, "GPUReclaimed", a.GPU.UUID)
}

func forceDeletedSlavePodIsReplaced(s *scene) {
	s.wantReservedAgainAfter(func(slave string) { s.ForceDeletePod(testnode.SlaveNamespace, slave) })
}

func failedSlavePodIsReplaced(s *scene) {
	s.wantReservedAgainAfter(func(slave string) {
		failed := map[string]any{"status": map[string]string{"phase": "Failed", "reason": "Evicted"}}
		s.must(s.API(http.MethodPatch, testnode.PodPath(testnode.SlaveNamespace, slave)+"/status", failed, nil))
	})
}

// wantReservedAgainAfter checks that the same GPU is reserved again, although the device plugin could allocate any of
// three others.
func (s *scene) wantReservedAgainAfter(lose func(slave string)) {
	c := s.pod("target")
	a := s.attach(c)[0]
	h := s.hold(c, "hold", device(a))
	s.awaitSlaveRunning(a)

	lose(a.SlavePod)
	s.measured("reserved again", s.Await("another slave pod has the GPU", func() error {
		listed, err := s.list()
		if err == nil && (len(listed) != 1 || listed[0].SlavePod == "" || listed[0].SlavePod == a.SlavePod) {
			err = fmt.Errorf("got %+v", listed)
		}
		return err
	}))
	s.awaitOnly(c, a)
	s.wantAlive(h)
	s.awaitEvent(c, "GPUReservationLost", a.GPU.UUID)
	s.detach(c, "--force")
}

func unreservedGPUIsRevokedButHoldersSurvive(s *scene) {
	c := s.pod("target")
	a := s.attach(c)[0]
	h := s.hold(c, "hold", device(a))
	resume := s.hang("kube-scheduler")

	s.ForceDeletePod(testnode.SlaveNamespace, a.SlavePod)
	s.measured("revoked", s.Await("the GPU is revoked", func() error {
		return equal("open", lines(s.Probe(c, device(a))), []string{"absent"})
	}))
	s.Probe(c, "mknod", "/dev/homemade", "195", fmt.Sprint(a.GPU.Minor))
	s.must(equal("a device file that the container created", lines(s.Probe(c, "/dev/homemade")), []string{"denied"}))
	s.awaitState(api.StateWaitingForGPU)
	time.Sleep(time.Second)

	resume()
	s.awaitOnly(c, a)
	s.wantAlive(h)
	s.detach(c, "--force")
}

// The daemon is stopped, so the competing pod is certain to win the race for the GPU.
func holdersAreKilledOnceAnotherPodHasTheGPU(s *scene) {
	c := s.pod("target")
	a := s.attach(c)[0]
	h := s.hold(c, "cling", device(a))
	pending := s.pendingRival()
	start := s.stop(testnode.Daemon)
	s.DiscardPod(testnode.SlaveNamespace, a.SlavePod)
	competitor := s.AwaitPod(pending)
	competitorHolder := s.hold(competitor, "hold", device(a))

	start()
	s.measured("revoked after the daemon's start", s.awaitOnly(c))
	s.wantEnded(h)
	s.wantAlive(competitorHolder)
	s.wantAccess(competitor, s.ownGPUs(competitor)...)
	s.awaitEvent(c, "GPUTaken", a.GPU.UUID)
}
