package ondemand

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podapi"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// This file has the notes: the lines that a program prints on stderr while it waits for a GPU, and when it loses one.

// Notice passes an Event on to the container's programs, if it says that they are about to lose a GPU. It does not block.
func (s *Service) Notice(e target.Event) {
	text := noteFor(e)
	if text == "" {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[e.Target]; c != nil {
		c.broadcast(text)
	}
}

func (s *Service) reportLoss(c *containerState, reply Reply) {
	var loss *podapi.Loss
	s.locked(func() {
		if c.lossUnreported {
			loss, c.lossUnreported = c.lastLoss, false
		}
	})
	if loss != nil {
		reply.Note(fmt.Sprintf("this container's previous GPU was taken back at %s, because %s", loss.Time.Format("2006-01-02 15:04:05 MST"), loss.Message))
	}
}

// reportWait sends one note as soon as the container waits in the queue, unless stop is called first.
func (s *Service) reportWait(ctx context.Context, c *containerState, deadline time.Time, reply Reply) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var reporting sync.WaitGroup
	reporting.Go(func() {
		for {
			changed := s.deps.Queue.QueueChanged()
			if w := s.waiting(c); w != nil {
				reply.Note(fmt.Sprintf("waiting for a free GPU, at place %d in this node's queue, for up to %v", w.Place, time.Until(deadline).Round(time.Second)))
				return
			}
			select {
			case <-ctx.Done():
				return
			case <-changed:
			}
		}
	})
	return func() {
		cancel()
		reporting.Wait()
	}
}

// waiting returns the container's request in the queue, or nil if it has none that has had to wait.
func (s *Service) waiting(c *containerState) *podapi.Waiting {
	for _, w := range s.deps.Queue.Queue() {
		if w.Namespace == c.target.Namespace && w.Pod == c.target.Pod && w.Container == c.target.Container && w.Reason != "" {
			return &podapi.Waiting{Place: w.Place, Count: w.Count, Since: w.Since}
		}
	}
	return nil
}

// noteFor returns what a container's programs are told of an Event, if anything.
func noteFor(e target.Event) string {
	switch e.Reason {
	case "GPULeaseEnding", "GPULeaseRenewed", "GPULeaseEnded", "GPUIdle", "GPUTaken", "GPUOverQuota":
		return e.Message
	case "GPUReclaimed": // Its message names the slave pod.
		return "a GPU's reservation was evicted, by a drain or for a pod of higher priority: the GPU is taken back, and processes that hold it are ended"
	}
	return ""
}
