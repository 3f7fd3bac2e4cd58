package e2e

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// awaitQueue waits until the queue has exactly these containers, in this order, and each entry has a reason.
func (s *scene) awaitQueue(want ...testnode.Container) (queue []api.Waiter) {
	s.Helper()
	s.Await("the queue is as expected", func() error {
		status, err := s.Client().Status(s.Context())
		queue = status.Queue
		if err == nil && !slices.EqualFunc(queue, want, func(w api.Waiter, c testnode.Container) bool { return w.Pod == c.Pod && w.Reason != "" }) {
			err = fmt.Errorf("the queue is %+v", queue)
		}
		return err
	})
	return queue
}

func (s *scene) awaitReason(place int, phrase string) {
	s.Helper()
	s.Await("a queue entry has the reason "+phrase, func() error {
		status, err := s.Client().Status(s.Context())
		if err == nil && (len(status.Queue) < place || !strings.Contains(status.Queue[place-1].Reason, phrase)) {
			err = fmt.Errorf("the queue is %+v", status.Queue)
		}
		return err
	})
}

func (s *scene) wantServed(answer testnode.Answer, gpus int) []api.Attachment {
	s.Helper()
	if answer.Exit != 0 || len(answer.Attachments) != gpus {
		s.Fatalf("got %v, want %d GPUs", answer, gpus)
	}
	return answer.Attachments
}

func queueServesInOrderAcrossARestart(s *scene) {
	job, owner := s.pod("job", testnode.WithGPUs(1)), s.pod("owner")
	large, small := s.pod("large"), s.pod("small")
	owned := s.attach(owner, count(free-1))
	first := s.background("attach", large.Target(), count(2), "--wait=10m")
	s.awaitQueue(large)
	second := s.background("attach", small.Target(), "--wait=10m")
	s.awaitQueue(large, small)

	s.detach(owner, "--gpu", owned[0].GPU.UUID)
	s.awaitReason(2, "kept for 1 earlier request")
	s.must(s.accounting(owned[1:]...))
	s.wantError(s.Ctl("attach", owner.Target()), api.ErrInsufficient, "--wait")
	s.Exec("systemctl", "restart", testnode.Daemon)
	s.awaitQueue(large, small)
	s.wantText(s.Try("gpuhotplugctl", "status").Stdout, large.Pod, small.Pod)

	s.DiscardPod(job.Namespace, job.Pod)
	freed := time.Now()
	s.wantAccess(large, s.wantServed(first(), 2)...)
	s.measured("served after an ordinary pod was deleted", time.Since(freed))
	s.detach(owner)
	answer := second()
	s.wantAccess(small, s.wantServed(answer, 1)...)
	s.wantText(answer.Stderr, "place 2 in the queue")
	s.detach(large)
	s.detach(small)
}

func waitersLeaveTheQueue(s *scene) {
	owner, c := s.pod("owner"), s.pod("waiter")
	s.attach(owner, count(free))
	s.wantError(s.Ctl("attach", c.Target(), count(s.GPUs+1), "--wait=10m"), api.ErrInsufficient, "only 5 healthy GPUs")
	s.wantError(s.Ctl("attach", c.Target(), "--wait=1s"), api.ErrInsufficient, "in vain", owner.Pod)

	interrupted := s.Command("sh", "-c", `echo $$ >/tmp/waiter; exec gpuhotplugctl attach "$0" --wait=10m`, c.Target())
	s.must(interrupted.Start())
	s.awaitQueue(c)
	s.Sh(`kill -s TERM "$(cat /tmp/waiter)"`)
	if interrupted.Wait() == nil {
		s.Error("the interrupted command succeeded")
	}
	s.awaitQueue()

	answer := s.background("attach", c.Target(), "--wait=10m")
	s.awaitQueue(c)
	s.DeletePod(c.Namespace, c.Pod)
	s.wantError(answer(), api.ErrNotFound)
	s.awaitQueue()
	s.detach(owner)
}

func cordonPausesTheQueue(s *scene) {
	c, uncordon := s.pod("target"), s.cordon()
	answer := s.background("attach", c.Target(), "--wait=10m")
	s.awaitReason(1, "cordoned")
	s.wantOnly(c)
	uncordon()
	s.wantOnly(c, s.wantServed(answer(), 1)...)
	s.detach(c)
}
