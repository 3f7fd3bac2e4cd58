package hotplug

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/allocate"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// targetWatch follows the container of a request that waits in the queue.
type targetWatch struct {
	manager *Manager
	target  target.Target
	// ref is the run of the container that was last found fit for a GPU.
	ref container.Ref
	// nextAsk is when to ask the API server again, while that run has no successor.
	nextAsk time.Time
	backoff wait.Backoff
}

// watchTarget fails unless the container runs now, and can be given a GPU.
func (m *Manager) watchTarget(ctx context.Context, t target.Target) (*targetWatch, error) {
	ref, _, err := m.deps.Reconciler.Check(ctx, t, nil)
	return &targetWatch{manager: m, target: t, ref: ref, backoff: allocate.StoppedPodBackoff()}, err
}

// check fails for good once the pod has ended, and with [allocate.Stalled] while the container restarts.
func (w *targetWatch) check(ctx context.Context) error {
	r := w.manager.deps.Reconciler
	if running, err := r.Observer.IsRunning(w.ref); running || err != nil {
		return err
	}
	if !time.Now().Before(w.nextAsk) {
		w.nextAsk = time.Now().Add(w.backoff.Step())
		if _, _, err := w.manager.resolve(ctx, w.target); err != nil {
			return err
		}
	}
	ref, _, err := r.Check(ctx, w.target, nil)
	if err == nil {
		w.ref, w.nextAsk, w.backoff = ref, time.Time{}, allocate.StoppedPodBackoff()
	} else if errors.Is(err, api.ErrNotFound) {
		return allocate.Stalled(err)
	}
	return err
}
