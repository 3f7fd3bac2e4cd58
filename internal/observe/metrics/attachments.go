package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/observe/chargeback"
)

var attachmentsDesc = prometheus.NewDesc("gpuhotplug_attachments", "Attachments by state.", []string{"state"}, nil)

type attachmentCollector struct{ metrics *Metrics }

// Describe sends nothing, which makes this an unchecked collector: the names of its labels change with the settings.
func (attachmentCollector) Describe(chan<- *prometheus.Desc) {}

func (c attachmentCollector) Collect(out chan<- prometheus.Metric) {
	// The metrics are sent without the lock, so that a slow scrape cannot block a change of the ledger.
	for _, metric := range c.metrics.attachmentMetrics() {
		out <- metric
	}
}

// A pod's namespace and name are in labels that start with target_, because Prometheus renames labels that its service discovery also sets.
func (m *Metrics) attachmentMetrics() (metrics []prometheus.Metric) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.startSample(m.accrue())
	states := map[api.AttachmentState]float64{api.StateAttached: 0}
	for _, tracked := range m.attachments {
		a := tracked.current
		if states[a.State]++; chargeback.IsBilled(a) {
			desc := prometheus.NewDesc("gpuhotplug_attachment_info", "Maps each hot-plugged GPU to its container.",
				[]string{"id", "uuid", "target_namespace", "target_pod", "target_container", "slave_pod"}, tracked.labels.Map())
			metrics = append(metrics, gauge(desc, 1, a.ID, a.GPU.UUID, a.Namespace, a.Pod, a.Container, a.SlavePod))
		}
	}
	for state, count := range states {
		metrics = append(metrics, gauge(attachmentsDesc, count, string(state)))
	}
	for namespace, accounts := range m.usage.accounts {
		for labels, account := range accounts {
			metrics = append(metrics, account.metrics(namespace, labels.Map())...)
		}
	}
	return metrics
}

func (a *account) metrics(namespace string, labels prometheus.Labels) []prometheus.Metric {
	counter := func(name, help string, seconds float64) prometheus.Metric {
		return constant(prometheus.NewDesc(name, help, []string{"target_namespace"}, labels), prometheus.CounterValue, seconds, namespace)
	}
	return []prometheus.Metric{
		counter("gpuhotplug_gpu_seconds_total", "Seconds for which a namespace had hot-plugged GPUs, summed over the GPUs.", a.seconds),
		counter("gpuhotplug_gpu_idle_seconds_total", "GPU-seconds in periods for which the driver reported no computing.", a.idle),
		counter("gpuhotplug_gpu_busy_seconds_total", "GPU-seconds in periods for which the driver reported some computing.", a.busy),
	}
}

func gauge(desc *prometheus.Desc, value float64, labels ...string) prometheus.Metric {
	return constant(desc, prometheus.GaugeValue, value, labels...)
}

func constant(desc *prometheus.Desc, kind prometheus.ValueType, value float64, labels ...string) prometheus.Metric {
	metric, err := prometheus.NewConstMetric(desc, kind, value, labels...)
	if err != nil {
		return prometheus.NewInvalidMetric(desc, err)
	}
	return metric
}
