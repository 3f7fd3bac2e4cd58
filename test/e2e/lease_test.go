package e2e

import (
	"fmt"
	"regexp"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

func leaseWarnsAndThenEndsItsHolders(s *scene) {
	c := s.pod("target")
	a := s.attach(c, "--ttl=1h")[0]
	if length := a.ExpiresAt.Sub(a.AttachedAt); (length - time.Hour).Abs() > time.Minute {
		s.Errorf("the lease lasts %v", length)
	}
	if table := s.Exec("gpuhotplugctl", "list", c.Target()); !regexp.MustCompile(`TIME LEFT\n.* (1h|5\dm)`).MatchString(table) {
		s.Errorf("the time left is not in:\n%s", table)
	}
	h := s.hold(c, "hold", device(a))

	s.ctl("renew", c.Target(), "--ttl=8s")
	s.awaitEvent(c, "GPULeaseEnding", fmt.Sprintf("PID %d (probe)", h.containerPID))
	s.awaitOnly(c)
	s.wantEnded(h)
	s.awaitEvent(c, "GPUDetached", "its lease ended")
	s.wantError(s.Ctl("renew", c.Target(), "--ttl=1h"), api.ErrNotFound, "no GPU on lease")
}

// The machine's clock cannot be stepped, so the ledger is made to look as it would after a step.
func leaseGoesByUptimeAcrossRestarts(s *scene) {
	c := s.pod("target")
	a := s.attach(c, "--ttl=1h")[0]
	h := s.hold(c, "hold", device(a))
	editLease := func(edit string) {
		start := s.stop(testnode.Daemon)
		s.editLedger(`(.attachments[] | select(.lease) | .lease) |= (` + edit + `)`)
		start()
		s.AwaitReady()
	}

	editLease(`.expiresAt = "2001-01-01T00:00:00Z"`)
	s.detach(c, "--gpu", s.attach(c)[0].GPU.UUID) // makes sure of a pass over the container
	s.wantOnly(c, a)
	listed, err := s.list()
	if s.must(err); listed[0].ExpiresAt.Sub(a.ExpiresAt).Abs() > time.Minute {
		s.Errorf("it is shown to end at %v, want %v", listed[0].ExpiresAt, a.ExpiresAt)
	}

	editLease(`.endsAtUptime = "1s"`)
	s.measured("a lease that ran out is ended", s.awaitOnly(c))
	s.wantEnded(h)
}

// attachHeld attaches GPUs that would soon be idle, and has the driver say that they compute until a process holds the first.
func (s *scene) attachHeld(c testnode.Container, flags ...string) ([]api.Attachment, holder) {
	s.Helper()
	var jobs []string
	for _, gpu := range s.inventory() {
		jobs = append(jobs, gpu.UUID+" 1 50 100 running")
	}
	s.tellDriver("jobs", jobs...)
	got := s.attach(c, flags...)
	return got, s.hold(c, "hold", device(got[0]))
}

func idleGPUReturnsOnceUnheld(s *scene) {
	c := s.pod("target")
	got, h := s.attachHeld(c, count(2), "--idle=2s")
	s.killDaemon()
	s.tellDriver("jobs")
	s.awaitOnly(c, got[0])
	s.awaitEvent(c, "GPUDetached", got[1].GPU.UUID+" is back with the scheduler: it was idle")
	time.Sleep(2 * time.Second)
	s.wantOnly(c, got[0])
	s.wantAlive(h)

	s.kill(h.pid)
	s.awaitOnly(c)
}

func computePolicySparesWorkElsewhere(s *scene) {
	c := s.pod("target")
	busy := s.attach(c)[0]
	got, h := s.attachHeld(c, count(2), "--idle=2s", "--idle-policy=compute")
	held := got[0]
	s.tellDriver("processes", fmt.Sprintf("%s %d compute", busy.GPU.UUID, h.pid))
	s.tellDriver("jobs", fmt.Sprintf("%s %d 90 100 running", busy.GPU.UUID, h.pid))
	s.awaitOnly(c, busy, held) // the third shows that the time has come
	time.Sleep(2 * time.Second)
	s.wantAlive(h)

	var silence []string
	for _, call := range []string{"Samples", "ProcessUtilization", "UtilizationRates"} {
		silence = append(silence, "nvmlDeviceGet"+call+" * 3")
	}
	speak := s.tellDriver("faults", silence...)
	s.tellDriver("jobs")
	time.Sleep(4 * time.Second)
	s.wantOnly(c, busy, held)

	speak()
	s.awaitEvent(c, "GPUIdle", fmt.Sprintf("PID %d (probe)", h.containerPID))
	s.awaitOnly(c, busy)
	s.wantEnded(h)
	s.detach(c)
}
