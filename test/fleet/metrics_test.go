//go:build bench

package fleet

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// metrics are the API server's own. The keys are a metric's name and then the text of its labels.
type metrics map[string]map[string]float64

func (c *controlPlane) scrape() metrics {
	text, err := c.core.Get().AbsPath("/metrics").SetHeader("Accept", "text/plain").DoRaw(c.t.Context())
	testenv.Must(c.t, err)
	all := metrics{}
	for line := range strings.Lines(string(text)) {
		space := strings.LastIndexByte(line, ' ')
		if space < 0 || line[0] == '#' {
			continue
		}
		name, labels, _ := strings.Cut(line[:space], "{")
		if all[name] == nil {
			all[name] = map[string]float64{}
		}
		all[name][labels], err = strconv.ParseFloat(strings.TrimSpace(line[space:]), 64)
		testenv.Must(c.t, err)
	}
	for _, name := range []string{requestsMetric, dispatchedMetric, watchesMetric, heapMetric, stackMetric, residentMetric} {
		if all[name] == nil {
			c.t.Fatalf("the API server has no metric %s", name)
		}
	}
	return all
}

const (
	requestsMetric   = "apiserver_request_total"
	dispatchedMetric = "apiserver_flowcontrol_dispatched_requests_total"
	rejectedMetric   = "apiserver_flowcontrol_rejected_requests_total"
	watchesMetric    = "apiserver_longrunning_requests"
	heapMetric       = "go_memstats_heap_alloc_bytes"
	stackMetric      = "go_memstats_stack_inuse_bytes"
	residentMetric   = "process_resident_memory_bytes"
)

// by sums a metric by the values of some labels, which it joins with spaces.
func (m metrics) by(name string, labels ...string) map[string]float64 {
	pair, sums := regexp.MustCompile(`(\w+)="([^"]*)"`), map[string]float64{}
	for text, value := range m[name] {
		values := map[string]string{}
		for _, match := range pair.FindAllStringSubmatch(text, -1) {
			values[match[1]] = match[2]
		}
		var key string
		for _, label := range labels {
			key = strings.TrimSpace(key + " " + values[label])
		}
		sums[key] += value
	}
	return sums
}

func (m metrics) sum(name string) float64 { return m.by(name)[""] }

// increase is like by, for what a counter has gained since an earlier scrape.
func (m metrics) increase(before metrics, name string, labels ...string) map[string]float64 {
	sums := m.by(name, labels...)
	for key, value := range before.by(name, labels...) {
		sums[key] -= value
	}
	return sums
}
