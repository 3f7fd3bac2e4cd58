//go:build bench

// Package bench measures gpuhotplug on the test node, beside what a bare client can do there.
// A missed target fails nothing; an operation that does not work does.
//
//	BENCH_ONLY    sections between commas; all by default. An unknown one lists them
//	BENCH_ROUNDS  samples of each operation, 30 by default. Those that take seconds get a fifth as many
//	BENCH_REST    the pause before each timed operation, 500ms by default
//	BENCH_CYCLES  attaches and detaches in the section "cycles", 2000 by default
//	BENCH_OUT     the folder for benchmark.md and benchmark.svg, from the checkout; bin by default
package bench

import (
	"cmp"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

func TestBench(t *testing.T) {
	set := readSettings(t)
	// Two GPUs stay attached, so that an attach which is not a container's first can be measured.
	node := testnode.Start(t, testnode.Flavour{GPUs: many + 2})
	all := &bench{Node: node, t: t, settings: set, results: &results{times: map[string]series{}}}
	defer all.publish()
	all.prepare()
	run := func(name string, section func(*bench)) {
		t.Run(name, func(t *testing.T) {
			b := *all
			b.Node, b.t = node.For(t), t
			section(&b)
		})
	}
	run("interleaved", (*bench).interleaved)
	// These change the node, so each has it to itself.
	for _, s := range []struct {
		name string
		run  func(*bench)
	}{
		{"processes", (*bench).processes}, {"pods", (*bench).pods},
		{"requests", (*bench).requests}, {"rest", (*bench).atRest}, {"cycles", (*bench).endurance},
	} {
		if set.wants(s.name) {
			run(s.name, s.run)
		}
	}
}

type settings struct {
	sections       []string
	rounds, cycles int
	pause          time.Duration
	out            string
}

func readSettings(t *testing.T) settings {
	known := strings.Fields("attach detach move list cli baseline first eight nvml processes pods requests rest cycles")
	s := settings{sections: known, rounds: count(t, "BENCH_ROUNDS", "30"), cycles: count(t, "BENCH_CYCLES", "2000"), out: cmp.Or(os.Getenv("BENCH_OUT"), "bin")}
	if only := os.Getenv("BENCH_ONLY"); only != "" {
		s.sections = strings.Fields(strings.ReplaceAll(only, ",", " "))
	}
	for _, name := range s.sections {
		if !slices.Contains(known, name) {
			t.Fatalf("BENCH_ONLY has %q: choose from %s", name, strings.Join(known, ","))
		}
	}
	var err error
	if s.pause, err = time.ParseDuration(cmp.Or(os.Getenv("BENCH_REST"), "500ms")); err != nil || s.pause < 0 {
		t.Fatalf("BENCH_REST is %q: write a duration such as 500ms", os.Getenv("BENCH_REST"))
	}
	return s
}

func count(t *testing.T, name, usual string) int {
	n, err := strconv.Atoi(cmp.Or(os.Getenv(name), usual))
	if err != nil || n < 1 {
		t.Fatalf("%s is %q: write a number such as %s", name, os.Getenv(name), usual)
	}
	return n
}

// wants reports whether any of the sections is to run.
func (s settings) wants(sections ...string) bool {
	return slices.ContainsFunc(sections, func(name string) bool { return slices.Contains(s.sections, name) })
}
