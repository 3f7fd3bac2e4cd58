//go:build bench

// Package fleet measures what many daemons cost a real control plane. docs/fleet.md says what is simulated.
// A missed target does not fail the test, but a failed operation does.
//
//	FLEET_NODES    the sizes that the cluster grows through, 100,1000 by default
//	FLEET_WINDOW   how long each load is measured, 20s by default
//	FLEET_ROUNDS   timed attaches at each size, 100 by default
//	FLEET_PROFILE  if set, CPU profiles of the API server are recorded, which slows it
//
// The report, the logs and the profiles go to bin/fleet.
package fleet

import (
	"cmp"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestFleet(t *testing.T) {
	settings := readSettings(t)
	// One garbage collection stalls all simulated daemons at once, which no real cluster sees. So make it rare.
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	f := newFleet(t, settings)
	var report report
	defer func() { report.publish(t, settings.out) }()
	for _, size := range settings.sizes {
		f.grow(size)
		report.loads = append(report.loads, f.measure("at rest", f.rest))
		report.attaches = append(report.attaches, f.timeAttaches("one for each node"))
		report.loads = append(report.loads, f.measure("churn", func() string { return f.churn(f.nodes) }))
		others, serve := f.startWaiting()
		report.loads = append(report.loads, f.measure("churn and waiting", func() string { return f.churn(others) }))
		serve()
		f.stopDaemons()
		report.loads = append(report.loads, f.measure("no daemons", f.rest))
		report.loads = append(report.loads, f.measure("restart", f.restartDaemons))
		f.checkSteadyState()
	}
	f.shareBinding()
	report.loads = append(report.loads, f.measure("churn with one binding", func() string { return f.churn(f.nodes) }))
	report.attaches = append(report.attaches, f.timeAttaches("one for all"))
	f.checkSteadyState()
}

type settings struct {
	sizes   []int
	window  time.Duration
	rounds  int
	profile bool
	out     string
}

func readSettings(t *testing.T) settings {
	s := settings{profile: os.Getenv("FLEET_PROFILE") != ""}
	least := 10
	for text := range strings.SplitSeq(cmp.Or(os.Getenv("FLEET_NODES"), "100,1000"), ",") {
		size, err := strconv.Atoi(text)
		if err != nil || size < least {
			t.Fatalf("FLEET_NODES is %q: write growing sizes of at least 10, such as 100,1000", os.Getenv("FLEET_NODES"))
		}
		s.sizes, least = append(s.sizes, size), size+1
	}
	var err error
	if s.window, err = time.ParseDuration(cmp.Or(os.Getenv("FLEET_WINDOW"), "20s")); err != nil || s.window < time.Second {
		t.Fatalf("FLEET_WINDOW is %q: write a duration of at least 1s", os.Getenv("FLEET_WINDOW"))
	}
	if s.rounds, err = strconv.Atoi(cmp.Or(os.Getenv("FLEET_ROUNDS"), "100")); err != nil || s.rounds < 1 {
		t.Fatalf("FLEET_ROUNDS is %q: write a number such as 100", os.Getenv("FLEET_ROUNDS"))
	}
	s.out, err = filepath.Abs("../../bin/fleet")
	testenv.Must(t, err)
	testenv.Must(t, os.RemoveAll(s.out))
	testenv.Must(t, os.MkdirAll(s.out, 0o755))
	return s
}
