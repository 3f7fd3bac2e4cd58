// Package metrics counts what the daemon does, and serves it to Prometheus.
//
// Callers cannot create arbitrary series: each label value is a constant of the daemon, or describes a current or recent attachment.
// The number of series for recent attachments is limited.
package metrics

import (
	"errors"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/observe/chargeback"
	"github.com/gpuhotplug/gpuhotplug/internal/quota"
)

// Metrics is safe for concurrent use. Counting never waits for a scrape or for I/O.
type Metrics struct {
	registry                   *prometheus.Registry
	operations, ended, notices *prometheus.CounterVec
	repairs                    *prometheus.CounterVec
	waits                      *prometheus.HistogramVec
	latency, phases            *prometheus.HistogramVec

	mu          sync.Mutex
	attachments map[string]*attachment
	usage       usage
	sampler     sampler
}

// attachment is the latest state that the events have reported for an attachment.
type attachment struct {
	current api.Attachment
	// entered is when the attachment entered that state. It is zero if that was before the daemon started.
	entered time.Time
	// labels are the Prometheus labels for the pod's chosen labels.
	labels api.Labels
	// sampled is the time up to which the GPU's activity has been counted.
	sampled time.Time
}

// New returns metrics that are all zero. node is not queried before the first scrape.
func New(node Node) *Metrics {
	m := &Metrics{
		registry: prometheus.NewRegistry(), attachments: map[string]*attachment{},
		usage: usage{accounts: map[string]map[api.Labels]*account{}}, sampler: sampler{activity: node.Activity},
	}
	auto := promauto.With(m.registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return auto.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	histogram := func(name, help, label string) *prometheus.HistogramVec {
		buckets := []float64{.005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 120, 600}
		return auto.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, []string{label})
	}
	m.operations = counter("gpuhotplug_operations_total", "Requests to change something, by outcome: ok or the kind of the error.", "method", "outcome")
	m.latency = histogram("gpuhotplug_operation_duration_seconds", "Time to answer a request to change something.", "method")
	m.phases = histogram("gpuhotplug_phase_duration_seconds", "Time that attachments spent in a state other than attached.", "phase")
	m.waits = auto.NewHistogramVec(prometheus.HistogramOpts{
		Name: "gpuhotplug_wait_duration_seconds", Help: "Time that requests waited in the queue, by outcome: ok or the kind of the error.",
		Buckets: []float64{.5, 1, 5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 14400},
	}, []string{"source", "outcome"})
	m.ended = counter("gpuhotplug_attachments_ended_total", "Attachments that have ended.", "reason")
	m.notices = counter("gpuhotplug_notices_total", "Kubernetes Events recorded for pods.", "reason")
	m.repairs = counter("gpuhotplug_repairs_total", "Attempts to restore a container's access to a GPU.", "outcome")
	m.registry.MustRegister(attachmentCollector{m}, &nodeCollector{node: node},
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))

	// These series start at 0, because increase() misses the first increment of a new series, and alerts and the dashboard must see it.
	m.repairs.WithLabelValues("ok")
	m.repairs.WithLabelValues("failed")
	m.notices.WithLabelValues("GPUTaken")
	m.notices.WithLabelValues("GPUIdleButHeld")
	for _, method := range []string{api.MethodAttach, api.MethodDetach, api.MethodScale, api.MethodMove, api.MethodRenew, api.SourceAnnotation, api.SourcePod} {
		for _, outcome := range []api.Kind{
			"ok", api.ErrInternal, api.ErrInvalid, api.ErrNotFound, api.ErrInsufficient, api.ErrBusy, api.ErrUnsupported, api.ErrDenied, api.ErrUnavailable,
		} {
			m.operations.WithLabelValues(method, string(outcome))
		}
	}
	for _, source := range []string{api.SourceSocket, api.SourceAnnotation, api.SourcePod} {
		m.waits.WithLabelValues(source, "ok")
		m.waits.WithLabelValues(source, string(api.ErrInsufficient))
	}
	return m
}

// Operation counts a request to change something. method must be a socket method, "annotation" or "pod".
func (m *Metrics) Operation(method string, err error, took time.Duration) {
	m.operations.WithLabelValues(method, outcomeOf(err)).Inc()
	m.latency.WithLabelValues(method).Observe(took.Seconds())
}

// Waited counts a request that has left the queue after a wait.
func (m *Metrics) Waited(source string, err error, waited time.Duration) {
	m.waits.WithLabelValues(source, outcomeOf(err)).Observe(waited.Seconds())
}

// outcomeOf tells a full quota from the other refusals, which are faults of the node's setup.
func outcomeOf(err error) string {
	if _, exceeded := errors.AsType[*quota.Exceeded](err); exceeded {
		return "over_quota"
	}
	if err != nil {
		return string(api.AsError(err).Kind)
	}
	return "ok"
}

// Event counts an event. It must be called for every event, in order.
func (m *Metrics) Event(e api.Event) {
	if e.Notice != nil {
		m.notice(e.Notice.Reason)
	}
	if e.Attachment != nil {
		m.change(e.Type, *e.Attachment)
	}
}

func (m *Metrics) notice(reason string) {
	m.notices.WithLabelValues(reason).Inc()
	switch reason {
	case "GPURepaired", "GPURestored":
		m.repairs.WithLabelValues("ok").Inc()
	case "GPURepairFailed":
		m.repairs.WithLabelValues("failed").Inc()
	}
}

func (m *Metrics) change(kind api.EventType, next api.Attachment) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := m.accrue()
	a, known := m.attachments[next.ID]
	switch {
	case !known:
		a = &attachment{}
		if m.attachments[next.ID] = a; next.State == api.StateReserving {
			a.entered = now
		}
	case a.current.State != next.State:
		if a.current.State != api.StateAttached && !a.entered.IsZero() {
			m.phases.WithLabelValues(string(a.current.State)).Observe(now.Sub(a.entered).Seconds())
		}
		a.entered = now
	}
	if !chargeback.IsBilled(a.current) {
		a.sampled = now
	}
	if a.current, a.labels = next, m.usage.labels.of(next); kind == api.EventRemoved {
		delete(m.attachments, next.ID)
		if !next.AttachedAt.IsZero() {
			m.ended.WithLabelValues(next.Reason).Inc()
		}
	}
}
