package reserve

import (
	"context"
	"sync"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// The kubelet repeats a failed attempt to prepare a claim only after a minute or more, and one to stop a pod after 10 to 15 s.
// It also tries again after any change to the pod's annotations, which is how this file shortens both waits.

// retryInterval is the time between two such changes.
const retryInterval = 2 * time.Second

func (p *Pool) runKubeletRetries(ctx context.Context) {
	var prepared map[string]bool
	for changed := p.Changed(); ctx.Err() == nil; {
		var busy bool
		slaves, _ := p.CachedSlaves() // while they are unknown, no patch would get through
		for name, s := range slaves {
			busy = busy || needsKubelet(s, prepared[name])
		}
		if !busy {
			select {
			case <-ctx.Done():
			case <-changed:
			}
		} else if async.Sleep(ctx, retryInterval) {
			prepared = p.retryInKubelet(ctx, prepared)
		}
		changed = p.Changed()
	}
}

// needsKubelet reports whether the kubelet may still have to prepare a slave pod's claim, or to unprepare it.
func needsKubelet(s Slave, prepared bool) bool {
	return s.DeviceClass != "" && s.Admitted && (s.IsLive() && !prepared || !s.Evicted.IsZero())
}

// retryInKubelet gets and returns the slave pods whose claims are known to be prepared.
func (p *Pool) retryInKubelet(ctx context.Context, prepared map[string]bool) map[string]bool {
	next := map[string]bool{}
	slaves, _ := p.CachedSlaves()
	list := sync.OnceValues(func() (Allocations, error) { return p.Allocations(ctx) })
	for name, s := range slaves {
		// An ordinary stop ends about a second after the grace period.
		stopping := time.Since(s.Deadline) < retryInterval
		if next[name] = prepared[name]; !needsKubelet(s, prepared[name]) || stopping || !p.dra.DriverRuns() {
			continue
		}
		allocations, listErr := list()
		client, _, err := p.cluster.Connect(ctx)
		if next[name] = len(allocations.Of(name)) > 0; needsKubelet(s, next[name]) && listErr == nil && err == nil {
			patch := map[string]any{"metadata": map[string]any{"annotations": map[string]any{retriedKey: time.Now().UTC().Format(time.RFC3339)}}}
			_ = client.Patch(ctx, slavesPath+kube.Path(name), patch, nil) // the request that waits for the pod reports what it lacks
		}
	}
	return next
}
