//go:build bench

// Package bench measures gpuhotplug on the test node, and compares it with a bare client of the API server and the kubelet.
// A missed target does not fail the test, but a failed operation does.
//
//	BENCH_ONLY    comma-separated sections, all by default. An unknown name prints the list
//	BENCH_ROUNDS  samples of each operation, 100 by default. Operations that take seconds get an eighth as many, and "dra" half
//	BENCH_REST    the pause before each timed operation, 100ms by default. The wait for a quiet node comes on top
//	BENCH_CYCLES  attaches and detaches in the section "cycles", 2000 by default
//	BENCH_OUT     the directory for benchmark.md and benchmark.svg, relative to the checkout; bin by default
package bench

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// section is a group of measurements. It changes the node, so sections run one after another.
type section struct {
	name string
	// parts are further names that select the section.
	parts []string
	run   func(*bench)
}

func TestBench(t *testing.T) {
	all := &bench{t: t, settings: readSettings(t), results: &results{times: map[string]series{}}}
	defer all.publish()
	// The device plugin compares all pairs of GPUs for each pod. So a node has no more GPUs than it needs, since a slower
	// admission would flatter the ratios. Two stay attached, so that an attach which is not a container's first can be measured.
	all.onNode(testnode.Flavour{GPUs: 4},
		section{"interleaved", strings.Fields("attach detach move list cli baseline first nvml"), (*bench).interleaved},
		section{name: "processes", run: (*bench).processes}, section{name: "pods", run: (*bench).pods},
		section{name: "requests", run: (*bench).requests}, section{name: "cycles", run: (*bench).endurance},
		section{name: "quota", run: (*bench).quota}, section{name: "chart", run: (*bench).installs})
	all.onNode(testnode.Flavour{GPUs: many + 2}, section{name: "eight", run: (*bench).eight}, section{name: "rest", run: (*bench).atRest})
	all.onNode(testnode.Flavour{GPUs: onDemandGPUs}, section{name: "ondemand", run: (*bench).onDemand})
	all.onNode(testnode.Flavour{GPUs: 4, Allocator: testnode.DRA}, section{name: "dra", run: (*bench).dra})
}

func (b bench) onNode(flavour testnode.Flavour, sections ...section) {
	if sections = slices.DeleteFunc(sections, func(s section) bool { return !b.wants(append(s.parts, s.name)...) }); len(sections) == 0 {
		return
	}
	b.t.Run(strings.TrimSpace(fmt.Sprint(flavour.GPUs, " GPUs ", flavour.Allocator)), func(t *testing.T) {
		b.Node, b.t = testnode.Start(t, flavour), t
		b.prepare()
		for _, s := range sections {
			t.Run(s.name, func(t *testing.T) {
				b := b
				b.Node, b.t = b.For(t), t
				s.run(&b)
			})
		}
	})
}

type settings struct {
	sections       []string
	rounds, cycles int
	pause          time.Duration
	out            string
}

func readSettings(t *testing.T) settings {
	known := strings.Fields("attach detach move list cli baseline first eight nvml processes pods requests rest cycles quota chart ondemand dra")
	s := settings{sections: known, rounds: count(t, "BENCH_ROUNDS", "100"), cycles: count(t, "BENCH_CYCLES", "2000"), out: cmp.Or(os.Getenv("BENCH_OUT"), "bin")}
	if only := os.Getenv("BENCH_ONLY"); only != "" {
		s.sections = strings.Fields(strings.ReplaceAll(only, ",", " "))
	}
	for _, name := range s.sections {
		if !slices.Contains(known, name) {
			t.Fatalf("BENCH_ONLY has %q: choose from %s", name, strings.Join(known, ","))
		}
	}
	var err error
	if s.pause, err = time.ParseDuration(cmp.Or(os.Getenv("BENCH_REST"), "100ms")); err != nil || s.pause < 0 {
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
