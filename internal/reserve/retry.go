package reserve

import (
	"context"
	"sync"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// The kubelet repeats a failed attempt to prepare a claim only after a minute or more, and a failed attempt to stop a pod after 10 to 15 s.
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

// retryInKubelet makes the kubelet sync each slave pod whose claim it has yet to prepare or unprepare.
// wasPrepared has the slave pods whose claims were known to be prepared, and the result replaces it.
func (p *Pool) retryInKubelet(ctx context.Context, wasPrepared map[string]bool) map[string]bool {
	prepared := map[string]bool{}
	slaves, _ := p.CachedSlaves()
	list := sync.OnceValues(func() (Allocations, error) { return p.Allocations(ctx) })
	for name, s := range slaves {
		prepared[name] = wasPrepared[name]
		// A deleted pod normally stops about a second after its grace period, so it needs no retry before then.
		stoppingNormally := time.Since(s.Deadline) < retryInterval
		if !needsKubelet(s, prepared[name]) || stoppingNormally || !p.dra.DriverRuns() {
			continue
		}
		allocations, err := list()
		prepared[name] = len(allocations.Of(name)) > 0
		if err == nil && needsKubelet(s, prepared[name]) {
			p.triggerSync(ctx, name)
		}
	}
	return prepared
}

// triggerSync changes an annotation of a slave pod. Errors are ignored, because the request that waits for the pod reports its own timeout.
func (p *Pool) triggerSync(ctx context.Context, slave string) {
	if client, _, err := p.cluster.Connect(ctx); err == nil {
		patch := map[string]any{"metadata": map[string]any{"annotations": map[string]any{retriedKey: time.Now().UTC().Format(time.RFC3339)}}}
		_ = client.Patch(ctx, slavesPath+kube.Path(slave), patch, nil)
	}
}
