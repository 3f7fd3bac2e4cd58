package e2e

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

func detachedGPUStartsTheNextPodAtOnce(s *scene) {
	c := s.pod("target")
	s.awaitSlaveRunning(s.attach(c)[0])
	rival := s.pendingRival()
	start := time.Now()
	s.detach(c)
	s.measured("detach", time.Since(start))
	next := s.AwaitPod(rival)
	s.measured("from the detach until the next pod runs", time.Since(start))
	s.wantNextPodUnstalled(next)
}

func deletedClaimStillReserves(s *scene) {
	c := s.pod("target")
	attached, h := s.attachHeld(c)
	rival := s.pendingRival()
	s.wantUndisturbedAccess(c, attached[0], func() {
		s.must(s.API(http.MethodDelete, testnode.ClaimPath(testnode.SlaveNamespace, s.claimOf(attached[0]).Name), nil, nil))
		s.killDaemon()
		s.awaitSound()
	})
	if claim := s.claimOf(attached[0]); claim.DeletionTimestamp == nil || claim.Status.Allocation == nil {
		s.Errorf("want a claim that is marked and allocated, got %+v", claim)
	}
	s.wantPending(rival)
	s.wantAlive(h)
	s.detach(c, "--force")
	s.wantNextPodUnstalled(s.AwaitPod(rival))
}

// wantUndisturbedAccess checks that the GPU can be opened all through an event, and has the same slave pod afterwards.
func (s *scene) wantUndisturbedAccess(c testnode.Container, a api.Attachment, event func()) {
	s.Helper()
	wantNoGap := s.watch(c, device(a))
	event()
	wantNoGap()
	s.must(s.reserved(a))
	s.wantOnly(c, a)
}

func claimThatIsReallyGoneIsReplaced(s *scene) {
	s.wantReservedAgainAfter(func(slave string) {
		path := testnode.ClaimPath(testnode.SlaveNamespace, s.claimOf(api.Attachment{SlavePod: slave}).Name)
		s.must(s.API(http.MethodDelete, path, nil, nil))
		s.must(s.API(http.MethodPatch, path, map[string]any{"metadata": map[string]any{"finalizers": nil}}, nil))
	})
	s.wantAllGPUsUsable()
}

// The scheduler allocates the GPUs of a force-deleted pod while that pod still runs, and the first attempt to prepare them fails.
func attachWaitsForAForceDeletedPodsGPU(s *scene) {
	c := s.pod("target")
	old := s.pod("old", testnode.WithGPUs(free), func(pod *corev1.Pod) { pod.Spec.Containers[0].Command = []string{"/probe", "cling", "/dev/null"} })
	s.ForceDeletePod(old.Namespace, old.Pod)
	start := time.Now()
	attached := s.attach(c, "--wait=1m")
	if s.Alive(old.PID) {
		s.Error("the GPU was attached while its previous pod was still running")
	}
	s.measured("attach after a force delete", time.Since(start))
	s.wantOnly(c, attached...)
	s.detach(c)
}

// A webhook holds the claim's creation until the daemon is stopped. The daemon is then killed, once without the claim and once with it.
func killBetweenThePodAndItsClaim(s *scene) {
	c := s.pod("target")
	arrived, verdicts := make(chan struct{}), make(chan bool)
	s.interceptClaims(func() bool { arrived <- struct{}{}; return <-verdicts })
	for _, allowed := range []bool{false, true} {
		ctx, giveUp := context.WithCancel(s.Context())
		go s.Client().Attach(ctx, api.AttachRequest{Pod: c.Pod}) //nolint:errcheck // it is cancelled
		select {
		case <-arrived:
		case <-time.After(testnode.Patience):
			s.Fatal("the daemon has not created a claim")
		}
		s.Signal(testnode.Daemon, "STOP")
		giveUp() // otherwise the client would repeat the request to the next daemon
		if allowed {
			verdicts <- true
			s.Await("the claim exists", func() error { return equal("claims", []string{fmt.Sprint(len(s.SlaveClaims()))}, []string{"2"}) })
		}
		if s.killDaemon(); !allowed {
			verdicts <- false
		}
		s.awaitOnly(c)
		s.wantAllGPUsUsable()
	}
}

// interceptClaims asks allow about each claim that is created for a slave pod, until the scenario ends.
func (s *scene) interceptClaims(allow func() bool) {
	server := s.serveOnNode(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			s.Error(err)
			return
		}
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: !*review.Request.DryRun && allow()}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(review) // the API server has hung up if the daemon is dead
	})
	const path = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
	s.must(s.API(http.MethodPost, path, map[string]any{
		"metadata": map[string]string{"name": "claims"},
		"webhooks": []map[string]any{{
			"name": "claims.example.com", "sideEffects": "None", "admissionReviewVersions": []string{"v1"}, "timeoutSeconds": 30,
			"clientConfig":      map[string]any{"url": server.URL, "caBundle": pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})},
			"namespaceSelector": map[string]any{"matchLabels": map[string]string{corev1.LabelMetadataName: testnode.SlaveNamespace}},
			"rules":             json.RawMessage(`[{"operations":["CREATE"],"apiGroups":["resource.k8s.io"],"apiVersions":["v1"],"resources":["resourceclaims"]}]`),
		}},
	}, nil))
	awaitDryRun := func(refused bool) {
		s.Await("the webhook's registration has taken effect", func() error {
			if answer := s.Ctl("doctor"); strings.Contains(answer.Stdout, "claims.example.com") != refused {
				return errors.New(answer.Stdout)
			}
			return nil
		})
	}
	s.Cleanup(func() {
		s.must(s.API(http.MethodDelete, path+"/claims", nil, nil))
		awaitDryRun(false)
	})
	awaitDryRun(true)
}

func driverRestartDisturbsNothing(s *scene) {
	c := s.pod("target")
	a := s.attach(c)[0]
	s.awaitSlaveRunning(a)
	s.wantUndisturbedAccess(c, a, func() {
		s.Exec("systemctl", "restart", testnode.DRADriverUnit)
		s.awaitSound()
	})
	s.attach(c, count(free-1))
	s.detach(c)
	s.wantAllGPUsUsable()
}

func driverIsDownDuringAttachAndDetach(s *scene) {
	c, other := s.pod("target"), s.pod("other")
	a := s.attach(c)[0]
	s.awaitSlaveRunning(a)
	start := s.stop(testnode.DRADriverUnit)

	s.wantError(s.Ctl("attach", other.Target()), api.ErrUnavailable, "DRA driver is not running")
	s.must(s.doctor().has("device-plugin", api.CheckFail, "DRA driver is not running"))
	s.wantOnly(c, a)
	s.wantError(s.Ctl("detach", c.Target()), api.ErrUnavailable, "start NVIDIA's DRA driver")
	s.must(s.granted(c))
	if s.claimOf(a).Status.Allocation == nil {
		s.Error("the GPU is free, although it is still prepared for the slave pod")
	}

	waiting := s.background("attach", other.Target(), count(free), "--wait=10m")
	s.awaitQueue(other)
	start()
	s.awaitOnly(other, s.wantServed(waiting(), free)...)
	s.detach(other)
	s.wantAllGPUsUsable()
}

// The driver is suspended, so it seems to run but does not publish its slice again.
func resourceSliceDisappears(s *scene) {
	c := s.pod("target")
	attached, h := s.attachHeld(c)
	s.awaitSlaveRunning(attached[0])
	resume := s.hang(testnode.DRADriverUnit)
	s.wantUndisturbedAccess(c, attached[0], func() {
		s.Exec("kubectl", "delete", "resourceslices", "--all")
		s.awaitFinding("device-plugin", api.CheckFail, "no ResourceSlice")
		s.wantError(s.Ctl("attach", c.Target()), api.ErrUnavailable, "no ResourceSlice")
		s.wantText(s.ctl("gpus").Stdout, c.Pod)

		s.Exec("rm", stateDir+"/dra-devices.json")
		s.killDaemon() // the new daemon cannot tell which GPU a claim has, and must not conclude anything from that
		s.wantError(s.Ctl("gpus"), api.ErrUnavailable, "no ResourceSlice says which GPU")
		resume()
		s.Exec("systemctl", "restart", testnode.DRADriverUnit)
		s.awaitSound()
	})
	s.wantAlive(h)
	s.detach(c, "--force")
	s.wantAllGPUsUsable()
}

func newDaemonRestoresGPUsWithoutASlice(s *scene) {
	old := s.pod("target")
	a := s.attach(old)[0]
	s.awaitSlaveRunning(a)
	resume := s.hang(testnode.DRADriverUnit)
	s.Exec("kubectl", "delete", "resourceslices", "--all")
	s.killDaemon()
	s.wantText(s.ctl("gpus").Stdout, old.Pod)

	s.kill(old.PID)
	c := s.container(old, old.Name)
	s.Await("the new container has the GPU", func() error { return s.access(c, a) })
	s.wantError(s.Ctl("attach", c.Target()), api.ErrUnavailable, "no ResourceSlice offers")
	resume()
	s.Exec("systemctl", "restart", testnode.DRADriverUnit)
	s.awaitSound()
	s.detach(c)
}

func preparingFailsOrIsSlow(s *scene) {
	c := s.pod("target")
	repair := s.untilEnd(s.SetPrepareFault("9"))
	s.wantError(s.Ctl("attach", c.Target()), api.ErrUnavailable, "has not prepared")
	s.awaitOnly(c)
	repair()

	repair = s.untilEnd(s.SetPrepareFault("hang"))
	answer := s.background("attach", c.Target(), "--wait=10m")
	s.awaitPods(testnode.SlaveNamespace, "are admitted", 2, func(pod corev1.Pod) bool { return pod.Status.StartTime != nil })
	s.awaitState(api.StateReserving)
	s.must(s.granted(c))
	repair()
	s.awaitOnly(c, s.wantServed(answer(), 1)...)
	s.detach(c)
	s.wantAllGPUsUsable()
}
