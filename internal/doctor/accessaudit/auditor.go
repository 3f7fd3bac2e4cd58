// Package accessaudit finds containers that can open a GPU that the scheduler did not give them.
// It reads the device filter of each container's cgroup, and changes nothing.
package accessaudit

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/cri"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const (
	// scanInterval is how stale the cache can be. A container's device filter seldom changes once it runs,
	// and reading those of 100 containers takes about 60 ms of CPU time.
	scanInterval = 2 * time.Minute
	// scanConcurrency is how many containers a scan inspects at once.
	scanConcurrency = 8
)

// Parts are the dependencies of an [Auditor].
type Parts struct {
	Log     *slog.Logger
	Ledger  *ledger.Ledger
	Cluster interface {
		PodObject(ctx context.Context, namespace, name string) (*corev1.Pod, error)
	}
	Runtime interface {
		Containers(context.Context) (map[string]target.Target, error)
		Running(context.Context, target.Target) (cri.Container, bool, error)
		Getenv(ctx context.Context, id, name string) string
	}
	Pool interface {
		Allocations(context.Context) (reserve.Allocations, error)
		Slaves(context.Context) (map[string]reserve.Slave, error)
		CountClaimed(context.Context, *corev1.Pod, corev1.Container) (int, error)
	}
	Driver interface {
		Computing(uuids []string) (map[string][]int, error)
	}
	Host interface {
		Locate(id string, pid int) (container.Ref, error)
		Allowed(container.Ref, []device.File) ([]bool, error)
		Users(container.Ref, []container.GPUQuery) ([]api.Process, error)
	}
}

// Auditor finds unexpected access to GPUs. It caches which GPUs each container can open, so that an attach
// does not have to read every cgroup.
type Auditor struct {
	parts Parts
	guard async.Guard
	// cache is keyed by container ID. A scan replaces the map and never modifies it.
	cache atomic.Pointer[map[string]containerInfo]
}

// New returns an auditor with an empty cache.
func New(parts Parts) *Auditor {
	a := &Auditor{parts: parts}
	a.cache.Store(&map[string]containerInfo{})
	return a
}

// Run refreshes the cache periodically until ctx ends. It makes no call to the API server.
func (a *Auditor) Run(ctx context.Context) {
	for tick := time.Tick(scanInterval); ; {
		// Ignoring the error is safe: Audit repeats the scan and reports what fails.
		_, _ = a.scan(ctx, scanOptions{rereadFilters: true})
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
	}
}

// scanOptions say what a scan reads in addition to the device filters of new containers.
type scanOptions struct {
	// rereadFilters reads the device filters of cached containers too.
	rereadFilters bool
	// fetchPods gets the pod of each container that can open a GPU, unless an earlier scan has tried to.
	fetchPods bool
	// retryPods also gets the pods that an earlier scan could not get.
	retryPods bool
}

// scan returns the running containers, and replaces the cache with them. Slave pods are not inspected.
func (a *Auditor) scan(ctx context.Context, opts scanOptions) ([]containerInfo, error) {
	running, err := a.parts.Runtime.Containers(ctx)
	if err != nil {
		return nil, err
	}
	ids, cached := slices.Sorted(maps.Keys(running)), *a.cache.Load()
	containers, errs := make([]containerInfo, len(ids)), make([]error, len(ids))
	var group errgroup.Group
	group.SetLimit(scanConcurrency)
	for i, id := range ids {
		info, isCached := cached[id]
		containers[i] = info
		readFilter := !isCached || opts.rereadFilters
		if running[id].Namespace == kube.SlaveNamespace || !readFilter && !info.needsPod(opts) {
			continue
		}
		group.Go(func() error {
			var err error
			if readFilter {
				info, err = a.inspect(ctx, id, running[id], info)
			}
			if err != nil {
				errs[i] = fmt.Errorf("container %v: %w", running[id], err)
			} else if info.needsPod(opts) {
				info = a.withPod(ctx, info)
			}
			containers[i] = info
			return nil
		})
	}
	_ = group.Wait() // The group would keep only the first error, so they are collected in errs.
	cache := map[string]containerInfo{}
	for i, id := range ids {
		if containers[i].target.Complete() {
			cache[id] = containers[i]
		}
	}
	a.cache.Store(&cache)
	return containers, errors.Join(errs...)
}
