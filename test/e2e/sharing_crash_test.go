package e2e

import (
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// This file interrupts the daemon while a container gains or loses a share of a GPU of which it has another.

func replicasOutliveCrashes(s *scene) {
	defer s.timeSlice(false, "nvidia.com/gpu")()
	c := s.pod("target")
	s.wantSharesOutliveCrashes(c, 2*s.GPUs, func(attached ...api.Attachment) { s.wantAccess(c, distinct(attached)...) })
}

func migDevicesOutliveCrashes(s *scene) {
	defer s.splitIntoMIG("single")()
	layout, c := s.migLayout("single"), s.pod("target")
	s.wantSharesOutliveCrashes(c, len(layout), func(attached ...api.Attachment) { s.wantMIG(c, layout, attached...) })
}

// wantSharesOutliveCrashes attaches all of the node's shares but one, so that the plugin has to deal that one each time.
func (s *scene) wantSharesOutliveCrashes(c testnode.Container, shares int, wantAccess func(...api.Attachment)) {
	kept := s.attach(c, count(shares-1), "--gang")
	await := func(what string, attached ...api.Attachment) {
		s.Helper()
		s.Await(what, func() error { return s.books(attached...) })
		wantAccess(attached...)
	}
	last := s.attach(c)[0]
	wantNoGap := s.watch(c, device(last))

	// No test can hold the daemon within a grant, so this one writes the ledger that a kill there leaves.
	start := s.stop(testnode.Daemon)
	s.editLedger(`(.attachments[] | select(.id == "` + last.ID + `")).phase = "granting"`)
	start()
	await("the attach is finished", append(kept, last)...)

	// A detach is cut while it waits for the kubelet to give the share back.
	resume := s.hang("kubelet")
	answer := s.background("detach", "--id", last.ID)
	s.Await("the slave pod is deleted", func() error {
		if _, err := s.Pod(testnode.SlaveNamespace, last.SlavePod); !errors.Is(err, testnode.ErrNotFound) {
			return errors.New("it is not")
		}
		return nil
	})
	s.killDaemon()
	s.wantError(answer(), api.ErrUnavailable)
	resume()
	await("the detach is finished", kept...)
	s.AwaitReady()

	// A slave pod that is admitted after the crash is deleted, though the container can open its GPU's node.
	resume = s.hang("kube-scheduler")
	answer = s.background("attach", c.Target())
	stray := s.awaitUnknownSlave(kept)
	s.Signal(testnode.Daemon, "STOP")
	resume()
	s.awaitPodStatus(stray.Namespace, stray.Name, "is admitted", func(status corev1.PodStatus) bool { return status.StartTime != nil })
	s.killDaemon()
	s.wantError(answer(), api.ErrUnavailable)
	await("the attach is undone", kept...)
	s.AwaitReady()

	// A rebuilt ledger has every share, and still knows that the GPU stays until its last share goes.
	last = s.attach(c)[0]
	s.loseLedger(append(kept, last)...)
	wantAccess(append(kept, last)...)
	rebuilt := s.ctl("list", c.Target()).Attachments
	s.ctl("detach", "--id", rebuilt[slices.IndexFunc(rebuilt, func(a api.Attachment) bool { return a.SlavePod == last.SlavePod })].ID)
	s.must(s.books(kept...))
	wantAccess(kept...)
	wantNoGap()
	s.detach(c)
	wantAccess()
}

// awaitUnknownSlave returns a slave pod that none of the attachments has.
func (s *scene) awaitUnknownSlave(known []api.Attachment) (slave corev1.Pod) {
	s.Helper()
	s.Await("there is a new slave pod", func() error {
		for _, slave = range s.SlavePods() {
			if !slices.ContainsFunc(known, func(a api.Attachment) bool { return a.SlavePod == slave.Name }) {
				return nil
			}
		}
		return errors.New("there is none")
	})
	return slave
}
