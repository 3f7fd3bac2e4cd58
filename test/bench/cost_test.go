//go:build bench

package bench

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/cilium/ebpf"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

const (
	// syncPeriod is how often the daemon checks its attachments without being asked.
	syncPeriod  = 15 * time.Second
	metricsPort = "9479"
	// maxResidentMiB is the target for the daemon and its NVML helpers together.
	maxResidentMiB = 36
	// warmUp is the number of cycles that fills the daemon's bounded lists: the ledger's 256 receipts, and the recent events.
	warmUp = 150
)

func (b *bench) atRest() { b.restWith(many, "") }

// restWith measures the idle daemon with this many GPUs attached, two of which every section starts with.
func (b *bench) restWith(gpus int, suffix string) {
	defer b.audit()()
	defer b.detach(b.attach(b.source, gpus-2, false))
	b.settle()
	time.Sleep(eventDelay)
	window := syncPeriod * time.Duration(min(4, 1+b.rounds/10))
	before := b.cpuTime(daemonCgroup)
	own, _ := b.requestsDuring(func() { time.Sleep(window) })
	share := 100 * float64(b.cpuTime(daemonCgroup)-before) / float64(window)
	resident, anonymous, processes := b.serviceMemoryMiB()
	maps.DeleteFunc(own, func(kind string, _ int) bool { return strings.HasPrefix(kind, "watch ") })

	name := fmt.Sprintf("at rest with %d GPUs for %v%s: ", gpus, window, suffix)
	b.addRow(row{
		measure: name + "resident, with any NVML helper",
		figure:  fmt.Sprintf("%.1f MiB, of which %.1f are files; processes: %d", resident, resident-anonymous, processes),
		target:  fmt.Sprintf("at most %d MiB", maxResidentMiB), met: resident <= maxResidentMiB,
	})
	b.addRow(row{measure: name + "CPU", figure: fmt.Sprintf("%.3f%% of a core", share), target: "under 0.1%", met: share < 0.1})
	b.addRow(row{measure: name + "API requests but watches", figure: own.String(), target: "none", met: len(own) == 0})
}

// serviceMemoryMiB adds up the processes of the daemon's service, so a page that two of them share counts twice.
func (b *bench) serviceMemoryMiB() (resident, anonymous float64, processes int) {
	for _, pid := range strings.Fields(b.Exec("cat", "/sys/fs/cgroup/"+daemonCgroup+"/cgroup.procs")) {
		status, _ := os.ReadFile(b.Path("/proc/" + pid + "/status")) // A helper may have just exited.
		if text := string(status); strings.Contains(text, "VmRSS:") {
			resident += b.number(text, "VmRSS:") / 1024
			anonymous += b.number(text, "RssAnon:") / 1024
			processes++
		}
	}
	if processes == 0 {
		b.t.Fatal("the daemon's service has no process")
	}
	return resident, anonymous, processes
}

func (b *bench) residentMiB(process string) float64 {
	return b.number(b.read(process+"/status"), "VmRSS:") / 1024
}

// number returns the value on the line that starts with a key.
func (b *bench) number(text, key string) float64 {
	b.t.Helper()
	for line := range strings.Lines(text) {
		if words := strings.Fields(line); len(words) > 1 && words[0] == key {
			value, err := strconv.ParseFloat(words[1], 64)
			b.must(err)
			return value
		}
	}
	b.t.Fatalf("no %s in:\n%s", key, text)
	return 0
}

// gauge is something that could leak. Its value may grow by the factor slack.
type gauge struct {
	name         string
	value, slack float64
}

// endurance also measures halfway, to tell a leak from a cache that has filled up.
func (b *bench) endurance() {
	b.WriteFile("/etc/gpuhotplug/config.toml", fmt.Sprintf("metrics_address = %q\n", metricsPort))
	b.Exec("systemctl", "restart", testnode.Daemon)
	b.AwaitReady()
	c := b.pod("cycled", withGlibc)
	after := func(cycles int) []gauge {
		for range cycles {
			start := time.Now()
			b.detach(b.attach(c, 1, false))
			b.record(cycle, start)
		}
		b.settle()
		time.Sleep(eventDelay)
		return b.gauges(c)
	}
	cold := after(1) // This opens the connections that the daemon keeps.
	first, half, last := after(warmUp), after(b.cycles/2), after(b.cycles-b.cycles/2)
	for i, g := range first {
		b.addRow(row{
			measure: fmt.Sprintf("after 1 cycle, %d, and %d and %d more: %s", warmUp, b.cycles/2, b.cycles, g.name),
			figure:  fmt.Sprintf("%.0f, %.0f, %.0f, %.0f", cold[i].value, g.value, half[i].value, last[i].value),
			ratio:   fmt.Sprintf("%.2f x the second", last[i].value/g.value),
			target:  fmt.Sprintf("at most %g x", g.slack), met: last[i].value <= g.value*g.slack,
		})
	}
}

func (b *bench) gauges(c testnode.Container) []gauge {
	daemon := b.daemon()
	descriptors, err := os.ReadDir(daemon + "/fd")
	b.must(err)
	mounts := b.read(daemon+"/mountinfo") + b.read(b.Path(fmt.Sprintf("/proc/%d/mountinfo", c.PID)))
	resident, metrics := b.residentMiB(daemon), b.scrape()
	// A scrape has goroutines of its own, which come and go while they are counted. A leaked goroutine is in every count.
	goroutines := b.number(metrics, "go_goroutines")
	for range 30 {
		time.Sleep(100 * time.Millisecond)
		goroutines = min(goroutines, b.number(b.scrape(), "go_goroutines"))
	}
	return []gauge{
		{"resident KiB", 1024 * resident, 1.1},
		{"heap goal in KiB", b.number(metrics, "go_memstats_next_gc_bytes") / 1024, 1.1},
		{"descriptors", float64(len(descriptors)), 1},
		{"goroutines", goroutines, 1},
		{"eBPF programs of the machine", float64(b.programs()), 1},
		{"mounts of the daemon and the container", float64(strings.Count(mounts, "\n")), 1},
		{"bytes of the ledger", float64(len(b.read(b.Path("/var/lib/gpuhotplug/ledger.json")))), 1.1},
	}
}

func (b *bench) scrape() string {
	resp, err := b.HTTP().Get("http://127.0.0.1:" + metricsPort + "/metrics")
	b.must(err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	b.must(err)
	return string(text)
}

// programs counts all of the kernel's eBPF programs, since a leaked program may be attached to nothing.
func (b *bench) programs() (count int) {
	for id := ebpf.ProgramID(0); ; count++ {
		var err error
		if id, err = ebpf.ProgramGetNextID(id); errors.Is(err, os.ErrNotExist) {
			return count
		}
		b.must(err)
	}
}
