package hotplug

import (
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
)

func TestAGPUThatNobodyHolds(t *testing.T) {
	unheld := api.AttachRequest{Idle: span(15 * time.Minute)}
	lent(t, "is returned that long after its last holder", unheld, func(_ *testing.T, s scene) {
		s.holder(proc{})
		s.wait(time.Hour)
		s.expect("a holder keeps it", func() bool { return s.open() && s.held() })
		s.happens(func() { s.procs = nil })
		s.wait(15*time.Minute - longestSample)
		s.expect("it is not returned early", s.open)
		s.wait(2 * longestSample)
		s.expect("it is returned", s.empty)
	})
	lent(t, "is kept by a job between two samples", unheld, func(_ *testing.T, s scene) {
		s.wait(14*time.Minute + time.Second)
		s.happens(func() { s.computed[s.gpu.UUID] = time.Now() })
		s.wait(14 * time.Minute)
		s.expect("it stays", s.open)
	})
	lent(t, "stays with a process that opens it at the last moment", unheld, func(_ *testing.T, s scene) {
		s.happens(func() { s.pouncing = true })
		s.wait(time.Hour)
		s.expect("the process lives, and has access", func() bool { return s.open() && len(s.procs) == 1 })
	})
	lent(t, "stays while holders cannot be searched", unheld, func(_ *testing.T, s scene) {
		s.happens(func() { s.unsearchable = true })
		s.wait(time.Hour)
		s.expect("it stays", s.open)
	})
	gang := unheld
	gang.Count, gang.Gang = new(2), true
	lent(t, "stays with the rest of its gang", gang, func(_ *testing.T, s scene) {
		s.holder(proc{})
		s.wait(time.Hour)
		s.expect("both stay", func() bool { return len(s.list()) == 2 && s.running(s.c).opens(s.gpus[1]) })
	})
}

func TestAGPUThatDoesNotCompute(t *testing.T) {
	compute := api.AttachRequest{Idle: span(15 * time.Minute), IdlePolicy: api.IdleCompute}
	lent(t, "is announced, and then taken by force", compute, func(_ *testing.T, s scene) {
		sleeper := s.holder(proc{clings: true})
		s.wait(10*time.Minute + longestSample)
		s.expect("its holder is named", s.warnedOf("GPUIdle", sleeper))
		s.wait(5*time.Minute - 2*longestSample)
		s.expect("it is not taken early", func() bool { return s.open() && sleeper.terminated.IsZero() })
		s.wait(2*longestSample + defaultGrace)
		s.expect("it is taken", func() bool { return s.empty() && !s.held() && !sleeper.terminated.IsZero() })
	})
	lent(t, "starts anew when it computes after the warning", compute, func(_ *testing.T, s scene) {
		s.holder(proc{})
		s.wait(14 * time.Minute)
		s.happens(func() { s.computed[s.gpu.UUID] = time.Now() })
		s.wait(14 * time.Minute)
		s.expect("it stays, and is announced again", func() bool { return s.held() && len(s.told("GPUIdle")) == 2 })
	})
	for name, keep := range map[string]func(scene){
		"its holder computes on another GPU": func(s scene) { s.hold(s.c, s.gpu, proc{computesOn: s.gpus[3].UUID}) },
		"its utilisation is unknown":         func(s scene) { s.unmetered = true },
		"the driver is down":                 func(s scene) { s.down[driver] = true },
		"a sidecar holds it":                 func(s scene) { s.hold(s.c, s.gpu, proc{beside: true}) },
	} {
		lent(t, "stays while "+name, compute, func(_ *testing.T, s scene) {
			sleeper := s.holder(proc{})
			s.happens(func() { keep(s) })
			s.wait(20 * time.Minute)
			s.expect("nothing happens", func() bool { return s.open() && sleeper.terminated.IsZero() && !s.heard("GPUIdle") })
		})
	}
	lent(t, "spares a process that it has not seen idle", compute, func(_ *testing.T, s scene) {
		sleeper := s.holder(proc{})
		s.happens(func() { s.pouncing = true })
		s.wait(20 * time.Minute)
		s.expect("both live", func() bool { return s.open() && len(s.procs) == 2 && sleeper.terminated.IsZero() })
	})
}
