package e2e

import (
	"fmt"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// awaitReservedBy waits until these GPUs are attached and open, and each has a claim or none has.
func (s *scene) awaitReservedBy(claims bool, c testnode.Container, gpus ...api.Attachment) {
	s.Helper()
	s.Await("the GPUs have new slave pods", func() error {
		for _, pod := range s.SlavePods() {
			if len(pod.Spec.ResourceClaims) > 0 != claims {
				return fmt.Errorf("slave pod %s has the claims %v", pod.Name, pod.Spec.ResourceClaims)
			}
		}
		return s.accounting(gpus...)
	})
	s.awaitOnly(c, gpus...)
}

func nodeMovesToDRAAndBackWithGPUsInUse(s *scene) {
	c, waiter := s.pod("target"), s.pod("waiter")
	s.wantError(s.Ctl("attach", c.Target(), "--device-class", testnode.GPUClass), api.ErrUnsupported, "this node uses the device plugin")
	held, h := s.attachHeld(c, "--ttl=1h")
	attached := slices.Concat(held, s.attach(c, count(2), "--gang"))
	daemon := s.daemonPID()

	// move follows the manual. Without the taint, the rival would take a hot-plugged GPU before that is reserved again.
	move := func(toDRA bool, switchKind func()) {
		s.Exec("kubectl", "taint", "node", s.Node.Name, "dra-move:NoSchedule")
		untaint := s.untilEnd(func() { s.Exec("kubectl", "taint", "node", s.Node.Name, "dra-move-") })
		switchKind()
		rival := s.create("rival", testnode.WithGPUs(s.GPUs-2))
		s.awaitReservedBy(toDRA, c, attached...)
		untaint()
		s.awaitPodStatus(rival.Namespace, rival.Name, "lacks GPUs", lacksGPUs)
		s.ForceDeletePod(rival.Namespace, rival.Name)
		s.wantAlive(h)
	}

	move(true, s.SwitchToDRA)
	s.must(s.awaitSound().has("device-plugin", api.CheckOK, "uses DRA"))
	s.attach(waiter)
	s.detach(waiter)

	s.wantSameDaemon(daemon)

	move(false, func() {
		s.SwitchToDevicePlugin()
		s.Exec("systemctl", "restart", testnode.Daemon) // otherwise it would give the DRA driver a minute to come back
	})
	s.detach(c, "--force")
}

func claimWinsAGPUWhileTheDaemonIsDown(s *scene) {
	c := s.pod("target")
	attached, h := s.attachHeld(c)
	start := s.stop(testnode.Daemon)
	s.SwitchToDRA()
	s.Cleanup(s.SwitchToDevicePlugin)
	rival := s.pod("rival", testnode.WithGPUs(s.GPUs))
	start()
	s.awaitEvent(c, "GPUTaken", attached[0].GPU.UUID)
	s.awaitOnly(c)
	s.wantEnded(h)
	s.DiscardPod(rival.Namespace, rival.Pod)
}

func bothOfferingGPUsIsRefused(s *scene) {
	c := s.pod("target")
	a := s.attach(c, "--wait=1m")[0]
	s.wantUndisturbedAccess(c, a, func() {
		s.Exec("systemctl", "start", testnode.DRADriverUnit)
		stop := s.untilEnd(func() { s.Sh(`systemctl stop "$1"; kubectl delete resourceslices --all`, testnode.DRADriverUnit) })
		s.wantError(s.Ctl("attach", c.Target()), api.ErrUnsupported, "both", "stop one of them")
		s.awaitFinding("device-plugin", api.CheckFail, "both")
		stop()
	})
	s.detach(c)
}

func oneInstallServesBothKindsOfNode(s *scene) {
	other := &scene{T: s.T, Node: s.JoinWith(s.T, testnode.DRA), stage: s.stage}
	other.Install()
	other.Setup()
	other.Exec("systemctl", "enable", "--now", testnode.Daemon)
	other.AwaitReady()
	here, there := s.pod("here"), other.pod("there")
	ofHere, ofThere := s.attach(here), other.attach(there)
	s.wantAccess(here, ofHere...)
	other.wantAccess(there, ofThere...)
	if claims := s.SlaveClaims(); len(claims) != 1 || claims[0].Name != other.claimOf(ofThere[0]).Name {
		s.Errorf("want one claim, on the node with DRA, got %+v", claims)
	}
	s.awaitSound()
	other.awaitSound()
	s.detach(here)
	other.detach(there)
	other.DiscardPod(there.Namespace, there.Pod)
}
