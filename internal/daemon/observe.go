package daemon

import (
	"context"
	"log/slog"
	"path/filepath"
	"sync"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/observe/chargeback"
	"github.com/gpuhotplug/gpuhotplug/internal/observe/feed"
	"github.com/gpuhotplug/gpuhotplug/internal/observe/metrics"
)

// observers follow the attachments and Events. They outlive a node, so that subscribers stay connected and counters keep their values.
type observers struct {
	feed       *feed.Feed
	chargeback *chargeback.Recorder
	metrics    *metrics.Metrics
}

func newObservers(env environment, s *service) *observers {
	cfg := env.config.Get()
	o := &observers{chargeback: chargeback.Open(filepath.Join(cfg.StateDir, "chargeback"), env.log)}
	busy := newMemoryTuner()
	o.feed = feed.New(func(e api.Event) {
		busy()
		o.metrics.Event(e)
	})
	o.metrics = metrics.New(metrics.Node{
		GPUs:   func(ctx context.Context) (api.GPUsResult, error) { return call(ctx, s, (*node).recentGPUs) },
		Status: s.Status, Subscribers: o.feed.Subscribers, Unwritten: o.chargeback.Unwritten, Activity: env.driver.Activity,
	})
	o.metrics.SetPodLabels(cfg.Chargeback.Labels) // This comes before the ledger's attachments, which would start series without the labels.
	return o
}

func (o *observers) run(ctx context.Context, live *config.Live, log *slog.Logger) {
	var serving sync.WaitGroup
	defer serving.Wait()
	serving.Go(func() {
		config.RunWith(ctx, live, func(c config.Config) string { return c.MetricsAddress }, func(ctx context.Context, address string) {
			if address != "" {
				o.metrics.Serve(ctx, address, log)
			}
		})
	})
	serving.Go(func() { o.followPodLabels(ctx, live) })
	o.chargeback.Run(ctx)
}

func (o *observers) followPodLabels(ctx context.Context, live *config.Live) {
	for ctx.Err() == nil {
		changed := live.Changed()
		o.metrics.SetPodLabels(live.Get().Chargeback.Labels)
		select {
		case <-ctx.Done():
		case <-changed:
		}
	}
}
