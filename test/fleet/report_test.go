//go:build bench

package fleet

import (
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

const (
	// attachTarget is how many times as long an attach may take as in the smallest cluster.
	attachTarget = 1.5
	// rareRate is the number of requests a second that a kind of request must reach in some load to get a row.
	rareRate = 1
)

type series []time.Duration

func (s series) quantile(q float64) time.Duration {
	return slices.Sorted(slices.Values(s))[int(math.Ceil(q*float64(len(s))))-1]
}

func milliseconds(d time.Duration) string { return fmt.Sprintf("%.1f ms", d.Seconds()*1000) }

type report struct {
	loads    []load
	attaches []timings
}

// publish prints what has been measured, also after a failure, and writes it to report.md in dir.
func (r *report) publish(t *testing.T, dir string) {
	text, bySize := attachTable(r.attaches), map[int][]load{}
	for _, l := range r.loads {
		bySize[l.nodes] = append(bySize[l.nodes], l)
	}
	for _, size := range slices.Sorted(maps.Keys(bySize)) {
		text += "\n" + loadTable(bySize[size])
	}
	fmt.Print("\n", text, "\n")
	testenv.Must(t, os.WriteFile(filepath.Join(dir, "report.md"), []byte(text), 0o644))
}

func row(cells ...string) string { return "| " + strings.Join(cells, " | ") + " |\n" }

func rule(columns int) string { return strings.Repeat("|---", columns) + "|\n" }

func attachTable(all []timings) string {
	text := row("Nodes", "Self-service bindings", "Attach, median", "p99", "Detach, median", "p99", "Ratio of attaches", fmt.Sprintf("At most %v x", attachTarget), "Cores of other work") + rule(9)
	for i, t := range all {
		var ratio, met string
		if i > 0 {
			times := float64(t.attach.quantile(0.5)) / float64(all[0].attach.quantile(0.5))
			ratio, met = fmt.Sprintf("%.2f x", times), map[bool]string{true: "yes", false: "no"}[times <= attachTarget]
		}
		text += row(fmt.Sprint(t.nodes), t.bindings, milliseconds(t.attach.quantile(0.5)), milliseconds(t.attach.quantile(0.99)),
			milliseconds(t.detach.quantile(0.5)), milliseconds(t.detach.quantile(0.99)), ratio, met, fmt.Sprintf("%.2f", t.otherCores))
	}
	return text
}

// loadTable has a column for each load, all of which are of one size.
func loadTable(loads []load) string {
	var text string
	add := func(name, format string, value func(load) any) {
		cells := []string{name}
		for _, l := range loads {
			cells = append(cells, fmt.Sprintf(format, value(l)))
		}
		text += row(cells...)
	}
	addRate := func(name string, requests func(load) float64) {
		add(name, "%.1f", func(l load) any { return requests(l) / l.took.Seconds() })
	}
	add(fmt.Sprint(loads[0].nodes, " nodes"), "%s", func(l load) any { return l.name })
	text += rule(1 + len(loads))
	add("seconds", "%.1f", func(l load) any { return l.took.Seconds() })
	addRate("requests a second", func(l load) (sum float64) {
		for _, requests := range l.requests {
			sum += requests
		}
		return sum
	})
	for _, kind := range frequentRequests(loads) {
		addRate("- "+kind, func(l load) float64 { return l.requests[kind] })
	}
	addRate("the daemons' requests a second, with new watches", func(l load) float64 { return l.daemonRequests })
	add("answers with status 429", "%.0f", func(l load) any { return l.throttled })
	add("- after a timeout in the queue", "%.0f", func(l load) any { return l.abandoned })
	add("open watches", "%.0f", func(l load) any { return l.watches })
	add("connections", "%d", func(l load) any { return l.connections })
	add("the API server's live heap and stacks, MiB", "%.0f", func(l load) any { return l.liveBytes / (1 << 20) })
	add("the API server's resident memory, MiB", "%.0f", func(l load) any { return l.residentBytes / (1 << 20) })
	for _, program := range []string{apiServer, etcd, scheduler, controllerManager, kwok, simulation, otherWork} {
		add("cores: "+program, "%.3f", func(l load) any { return l.cores[program] })
	}
	text += "\n"
	for _, l := range loads {
		if l.outcome != "" {
			text += fmt.Sprintf("- %s: %s\n", l.name, l.outcome)
		}
	}
	return text
}

func frequentRequests(loads []load) []string {
	kinds := map[string]bool{}
	for _, l := range loads {
		for kind, requests := range l.requests {
			if requests/l.took.Seconds() >= rareRate {
				kinds[kind] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(kinds))
}
