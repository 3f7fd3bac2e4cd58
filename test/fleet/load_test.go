//go:build bench

package fleet

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

const (
	// daemonsFlow is the FlowSchema of the service accounts outside kube-system. Only the daemons use one here.
	daemonsFlow = "service-accounts"
	// settleTime lets the Events and status updates of earlier work finish.
	settleTime = 3 * time.Second
	// profileTime is how much of the start of each load is profiled.
	profileTime = 10 * time.Second
)

// load is what the control plane did during one piece of work.
type load struct {
	name  string
	nodes int
	// outcome is what the work says of itself.
	outcome string
	took    time.Duration
	cores   map[string]float64
	// requests are counted by verb and resource, when they end. So they leave out the watches that are still open.
	requests                  map[string]float64
	daemonRequests, throttled float64
	// abandoned are those of the throttled requests that timed out or were cancelled while they were queued.
	abandoned float64
	// These are from the end of the work.
	watches, liveBytes, residentBytes float64
	connections                       int
}

func (f *fleet) measure(name string, work func() (outcome string)) load {
	time.Sleep(settleTime)
	l := load{name: name, nodes: len(f.nodes)}
	// A scrape is expensive, so the readings of CPU time lie between the two.
	before := f.scrape()
	var profiling sync.WaitGroup
	defer profiling.Wait()
	if f.profile {
		profiling.Go(func() { f.recordProfile(fmt.Sprintf("%d-%s.pprof", l.nodes, strings.ReplaceAll(name, " ", "-"))) })
	}
	start := f.readCPU()
	l.outcome = work()
	end := f.readCPU()
	after := f.scrape()

	l.took, l.cores = end.at.Sub(start.at), end.coresSince(start)
	l.requests = after.increase(before, requestsMetric, "verb", "resource", "subresource")
	l.throttled = after.increase(before, requestsMetric, "code")["429"]
	rejected := after.increase(before, rejectedMetric, "reason")
	l.abandoned = rejected["time-out"] + rejected["cancelled"]
	l.daemonRequests = after.increase(before, dispatchedMetric, "flow_schema")[daemonsFlow]

	// Go keeps freed memory for a while, so only what is left after a garbage collection can be compared between loads.
	_, err := f.core.Get().AbsPath("/debug/pprof/heap").Param("gc", "1").DoRaw(f.t.Context())
	testenv.Must(f.t, err)
	collected := f.scrape()
	l.liveBytes, l.residentBytes = collected.sum(heapMetric)+collected.sum(stackMetric), after.sum(residentMetric)
	l.watches, l.connections = collected.by(watchesMetric, "verb")["WATCH"], f.connections()
	f.t.Logf("%d nodes, %s: the API server used %.2f cores. %s", l.nodes, name, l.cores[apiServer], l.outcome)
	return l
}

func (f *fleet) recordProfile(name string) {
	profile, err := f.core.Get().AbsPath("/debug/pprof/profile").Param("seconds", fmt.Sprint(profileTime.Seconds())).DoRaw(f.t.Context())
	if err == nil {
		err = os.WriteFile(filepath.Join(f.out, name), profile, 0o644)
	}
	if err != nil {
		f.t.Errorf("profile the API server: %v", err)
	}
}
