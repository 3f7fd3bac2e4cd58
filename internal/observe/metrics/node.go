package metrics

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
)

const (
	// cacheTTL keeps unauthenticated scrapers from using up the kubelet's rate limit.
	cacheTTL = 5 * time.Second
	// queryTimeout is longer than status takes when a dependency hangs, and shorter than Prometheus's default scrape timeout.
	queryTimeout = 6 * time.Second
)

var (
	gpusDesc        = prometheus.NewDesc("gpuhotplug_gpus", "GPUs and MIG devices by state.", []string{"state"}, nil)
	componentDesc   = prometheus.NewDesc("gpuhotplug_component_up", "Whether a dependency of the daemon works.", []string{"component"}, nil)
	waitingDesc     = prometheus.NewDesc("gpuhotplug_waiting_requests", "Requests that wait for GPUs.", nil, nil)
	longestWaitDesc = prometheus.NewDesc("gpuhotplug_longest_wait_seconds", "How long the oldest request in the queue has waited so far.", nil, nil)
	subscribersDesc = prometheus.NewDesc("gpuhotplug_subscribers", "Current subscribers to events.", nil, nil)
	droppedDesc     = prometheus.NewDesc("gpuhotplug_subscribers_dropped_total", "Subscribers that were dropped for falling behind.", nil, nil)
	unwrittenDesc   = prometheus.NewDesc("gpuhotplug_chargeback_unwritten_records", "Chargeback records that could not be written yet.", nil, nil)
)

// Node has the functions that a scrape calls.
type Node struct {
	GPUs        func(context.Context) (api.GPUsResult, error)
	Status      func(context.Context) (api.Status, error)
	Subscribers func() (present int, dropped uint64)
	Unwritten   func() int
	// Activity reports whether a GPU has computed since a time. It must return even if the driver hangs.
	Activity func(uuid string, since time.Time) (device.Activity, error)
}

type nodeCollector struct {
	node         Node
	gpus, status cachedQuery
}

func (*nodeCollector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{gpusDesc, componentDesc, waitingDesc, longestWaitDesc, subscribersDesc, droppedDesc, unwrittenDesc} {
		out <- desc
	}
}

// Collect omits the metrics that it cannot get in time, because a scrape matters most when something hangs.
func (c *nodeCollector) Collect(out chan<- prometheus.Metric) {
	for _, result := range []*queryResult{c.gpus.get(c.countGPUs), c.status.get(c.checkComponents)} {
		for _, metric := range result.await() {
			out <- metric
		}
	}
	present, dropped := c.node.Subscribers()
	out <- gauge(subscribersDesc, float64(present))
	out <- constant(droppedDesc, prometheus.CounterValue, float64(dropped))
	out <- gauge(unwrittenDesc, float64(c.node.Unwritten()))
}

func (c *nodeCollector) countGPUs(ctx context.Context) (metrics []prometheus.Metric) {
	result, err := c.node.GPUs(ctx)
	if err != nil { // gpuhotplug_component_up shows the cause.
		return nil
	}
	states := map[api.GPUState]float64{api.GPUFree: 0, api.GPUAllocated: 0, api.GPUAttached: 0, api.GPUUnavailable: 0}
	for _, gpu := range result.GPUs {
		states[gpu.State]++
	}
	for state, count := range states {
		metrics = append(metrics, gauge(gpusDesc, count, string(state)))
	}
	return metrics
}

func (c *nodeCollector) checkComponents(ctx context.Context) (metrics []prometheus.Metric) {
	status, err := c.node.Status(ctx)
	if err != nil {
		return nil
	}
	for _, component := range status.Components {
		up := 0.0
		if component.OK {
			up = 1
		}
		metrics = append(metrics, gauge(componentDesc, up, component.Name))
	}
	var longest time.Duration
	for _, waiter := range status.Queue {
		if waiter.Reason != "" { // Without a reason, the request is still making its first attempt.
			longest = max(longest, time.Since(waiter.Since))
		}
	}
	return append(metrics, gauge(waitingDesc, float64(len(status.Queue))), gauge(longestWaitDesc, longest.Seconds()))
}

// cachedQuery shares one query among the scrapes that arrive while it runs, or within cacheTTL of its start.
type cachedQuery struct {
	mu   sync.Mutex
	last *queryResult
}

type queryResult struct {
	started time.Time
	done    chan struct{}
	metrics []prometheus.Metric
}

func (q *cachedQuery) get(query func(context.Context) []prometheus.Metric) *queryResult {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.last != nil && (!q.last.ready() || time.Since(q.last.started) < cacheTTL) {
		return q.last
	}
	a := &queryResult{started: time.Now(), done: make(chan struct{})}
	go func() {
		defer close(a.done)
		ctx, cancel := context.WithTimeout(context.Background(), queryTimeout)
		defer cancel()
		a.metrics = query(ctx)
	}()
	q.last = a
	return a
}

func (a *queryResult) ready() bool {
	select {
	case <-a.done:
		return true
	default:
		return false
	}
}

func (a *queryResult) await() []prometheus.Metric {
	select {
	case <-a.done:
	case <-time.After(time.Until(a.started.Add(queryTimeout))):
	}
	if !a.ready() {
		return nil
	}
	return a.metrics
}
