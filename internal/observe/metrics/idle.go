package metrics

import (
	"sync"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/observe/chargeback"
)

const (
	// sampleInterval is the least time from the end of one sample to the start of the next. However often anyone scrapes,
	// NVML is then closed most of the time. It is short enough for a scraper with an interval of 15 s to sample every time.
	sampleInterval = 10 * time.Second
	// maxSampledPeriod is the longest period that one sample may stand for. A longer one is neither idle nor busy.
	maxSampledPeriod = 5 * time.Minute
)

// sampler limits how often the GPUs' activity is read. [Metrics.mu] guards it.
type sampler struct {
	activity func(uuid string, since time.Time) (device.Activity, error)
	running  bool
	ended    time.Time
}

// startSample asks the driver in the background whether the attached GPUs have computed. Only a scrape calls it, with
// the lock held, so a daemon that nobody scrapes never starts NVML for it.
func (m *Metrics) startSample(now time.Time) {
	if m.sampler.running || now.Sub(m.sampler.ended) < sampleInterval {
		return
	}
	// The replicas of a time-sliced GPU share one call.
	byGPU := map[string][]*attachment{}
	for _, a := range m.attachments {
		// NVML has no utilisation for a MIG device.
		if uuid := a.current.GPU.UUID; chargeback.IsBilled(a.current) && !(device.GPU{GPU: a.current.GPU}).IsMIG() {
			byGPU[uuid] = append(byGPU[uuid], a)
		}
	}
	if len(byGPU) == 0 {
		return
	}
	m.sampler.running = true
	var calls sync.WaitGroup
	for uuid, attachments := range byGPU {
		since := now
		for _, a := range attachments {
			if a.sampled.Before(since) {
				since = a.sampled
			}
		}
		calls.Go(func() {
			activity, err := m.sampler.activity(uuid, since)
			if err != nil { // gpuhotplug_component_up and gpuhotplug_gpus show the cause.
				activity = device.Activity{}
			}
			m.countActivity(attachments, activity, now)
		})
	}
	go func() {
		calls.Wait()
		m.mu.Lock()
		defer m.mu.Unlock()
		m.sampler.running, m.sampler.ended = false, time.Now()
	}()
}

// countActivity adds the period from each attachment's previous sample until this one to its idle or busy time.
func (m *Metrics) countActivity(attachments []*attachment, activity device.Activity, until time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, a := range attachments {
		period := until.Sub(a.sampled)
		if period <= 0 { // A failed move has given the GPU back since the sample began.
			continue
		}
		a.sampled = until
		switch {
		case !activity.Known || period > maxSampledPeriod:
		case activity.Busy:
			m.usage.accountOf(a).busy += period.Seconds()
		default:
			m.usage.accountOf(a).idle += period.Seconds()
		}
	}
}
