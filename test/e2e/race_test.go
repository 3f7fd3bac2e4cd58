package e2e

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

func oneOfTwoRacingRequestsWins(s *scene) {
	first, second := s.pod("first"), s.pod("second")
	for round := range 4 {
		gang := fmt.Sprint("--gang=", round%2 == 1)
		waitForFirst := s.background("attach", first.Target(), count(3), gang)
		lost, won := s.Ctl("attach", second.Target(), count(3)), waitForFirst()
		winner, loser := first, second
		if won.Error != nil {
			won, lost, winner, loser = lost, won, loser, winner
		}
		if len(won.Attachments) != 3 {
			s.Fatalf("neither request succeeded: %v and %v", won, lost)
		}
		s.wantError(lost, api.ErrInsufficient, winner.Target())
		s.wantOnly(winner, won.Attachments...)
		s.wantAccess(loser)
		s.detach(winner)
	}
}

func requestRacesAnOrdinaryPod(s *scene) {
	c := s.pod("target")
	for headStart := time.Duration(0); headStart < 50*time.Millisecond; headStart += 10 * time.Millisecond {
		var result api.Result
		done := make(chan error, 1)
		go func() {
			var err error
			result, err = s.Client().Attach(s.Context(), api.AttachRequest{Pod: c.Pod, Count: new(3)})
			done <- err
		}()
		time.Sleep(headStart)
		competitor := s.create("competitor", testnode.WithGPUs(3))
		if err := <-done; err == nil {
			s.Logf("the request won with a head start of %v", headStart)
			s.awaitPodStatus(competitor.Namespace, competitor.Name, "lacks GPUs", lacksGPUs)
			s.wantOnly(c, result.Attachments...)
			s.detach(c)
		} else {
			s.wantKind(err, api.ErrInsufficient)
			s.wantOnly(c)
		}
		// Waiting for the pod also shows that it has passed the kubelet's admission.
		winner := s.AwaitPod(competitor)
		s.wantAccess(winner, s.ownGPUs(winner)...)
		s.removePod(competitor)
	}
}

// removePod deletes a pod, and waits until its GPUs are free.
func (s *scene) removePod(pod *corev1.Pod) {
	s.Helper()
	s.DiscardPod(pod.Namespace, pod.Name)
	s.Await(pod.Name+" has no GPU", func() error {
		if len(s.ownGPUs(testnode.Container{Namespace: pod.Namespace, Pod: pod.Name})) > 0 {
			return errors.New("the kubelet still lists its GPUs")
		}
		return nil
	})
}

func abandonedRequestHappensOnce(s *scene) {
	c := s.pod("target")
	request := api.AttachRequest{Pod: c.Pod, Count: new(2), RequestID: c.Pod}
	resume := s.hang("kube-scheduler")
	ctx, hangUp := context.WithCancel(s.Context())
	defer hangUp()
	done := make(chan error, 1)
	go func() {
		_, err := s.Client().Attach(ctx, request)
		done <- err
	}()
	s.awaitSlavePods(2)
	hangUp()
	s.wantKind(<-done, api.ErrUnavailable)
	resume()
	s.awaitAllOrNone(c, 2)

	result, err := s.Client().Attach(s.Context(), request)
	s.must(err)
	if len(result.Attachments) != 2 {
		s.Errorf("the retry returned %v, want two GPUs", uuids(result.Attachments))
	}
	s.wantOnly(c, result.Attachments...)
	s.detach(c)
}

func retryHappensOnceAcrossARestart(s *scene) {
	c := s.pod("target")
	attachID, detachID := "--request-id=attach-"+c.Pod, "--request-id=detach-"+c.Pod
	duplicate := s.background("attach", c.Target(), attachID)
	got := s.attach(c, attachID)
	s.must(equal("the duplicate request's GPUs", uuids(duplicate().Attachments), uuids(got)))
	s.killDaemon()
	s.must(equal("the retry's GPUs", uuids(s.attach(c, attachID)), uuids(got)))
	s.wantError(s.Ctl("attach", c.Target(), count(2), attachID), api.ErrInvalid, "another request")
	s.wantOnly(c, got...)

	// A late retry of a detach must not detach GPUs that were attached after the original request.
	s.detach(c, detachID)
	later := s.attach(c, count(2))
	s.killDaemon()
	s.must(equal("the retry's GPUs", uuids(s.detach(c, detachID).Attachments), uuids(got)))
	s.wantOnly(c, later...)
	s.detach(c)
}
