package reserve

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve/dra"
)

const (
	// releaseTimeout is how long a deleted slave pod may take to give up its GPUs.
	releaseTimeout = 5 * time.Second
	// unprepareTimeout is the same limit for a slave pod with a claim, which the kubelet must stop first. That usually takes 2 s.
	unprepareTimeout = 15 * time.Second
)

// Release deletes slave pods, and waits until both the scheduler and the kubelet have their GPUs back.
// Each pod is handled independently. Release returns those that are done, and the joined errors of the others.
func (p *Pool) Release(ctx context.Context, names []string) (released []string, err error) {
	client, _, err := p.cluster.Connect(ctx)
	if err != nil {
		return nil, err
	}
	// The kubelet rate-limits PodResources, so pods that ask at the same time share one call.
	var calls singleflight.Group
	list := func(context.Context) (Allocations, error) {
		allocations, err, _ := calls.Do("", func() (any, error) { return p.Allocations(ctx) })
		return allocations.(Allocations), err
	}
	errs := make([]error, len(names))
	var releasing sync.WaitGroup
	for i, name := range names {
		releasing.Go(func() { errs[i] = p.release(ctx, client, name, list) })
	}
	releasing.Wait()
	for i, name := range names {
		if errs[i] == nil {
			released = append(released, name)
		}
	}
	return released, joinDistinct(errs)
}

// release deletes one slave pod, unless it is already gone or belongs to another node, and waits for its GPUs.
func (p *Pool) release(ctx context.Context, client *kube.Client, name string, list func(context.Context) (Allocations, error)) error {
	if name == "" {
		return errors.New("release a slave pod that has no name") // the path would select the slave pods of every node
	}
	slave, err := p.ownSlave(ctx, client, name)
	if err != nil {
		return err
	}
	// Nothing in the pod needs time to stop, and any grace period keeps its GPUs for that long. But a force-deleted pod's claim
	// is free before the driver has unprepared it. The next pod would fail to prepare it, and try again only after a minute.
	var grace int64
	unprepare := slave.DeviceClass != "" && !p.hasChangedToPlugin(ctx)
	if unprepare {
		grace = 1
	}
	if slave.Name != "" {
		err := client.Delete(ctx, slavesPath+kube.Path(name), metav1.DeleteOptions{GracePeriodSeconds: &grace})
		if err != nil && !kube.IsPodNotFound(err, name) {
			return kube.Unexpected(err)
		}
	}
	if unprepare {
		// An evicted pod is already in its preStop hook, and the kubelet applies the shorter grace period only after that.
		if !slave.Evicted.IsZero() {
			if err := p.options().KillPod(ctx, kube.SlaveNamespace, name); err != nil {
				return fmt.Errorf("stop evicted slave pod %s: %w", name, err)
			}
		}
		if err := p.awaitDeallocated(ctx, name); err != nil {
			return err
		}
		p.removeFinished(ctx, client, name)
	}
	return p.awaitReleased(ctx, name, list)
}

// hasChangedToPlugin reports whether the device plugin has replaced the DRA driver. Nothing will then unprepare a claim.
func (p *Pool) hasChangedToPlugin(ctx context.Context) bool {
	if p.dra.DriverRuns() {
		return false
	}
	_, usesDRA, err := p.detect(ctx)
	return err == nil && !usesDRA
}

// removeFinished removes a deleted slave pod that has finished, which the kubelet would do only a second or two later.
// That is safe, because the kubelet reports a pod as finished only after the driver has unprepared its claim.
func (p *Pool) removeFinished(ctx context.Context, client *kube.Client, name string) {
	// Errors are ignored, since the pod reserves nothing and the kubelet removes it in the end.
	if pod, _ := p.cluster.PodObject(ctx, kube.SlaveNamespace, name); pod != nil && finished(pod) {
		_ = client.Delete(ctx, slavesPath+kube.Path(name), metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))})
	}
}

// awaitDeallocated waits until the kubelet has stopped a deleted slave pod, and its claim has given up its devices.
// It cannot see that while the watch is broken. The caller then relies on the kubelet, which lists a claim until it is unprepared.
func (p *Pool) awaitDeallocated(ctx context.Context, name string) error {
	ctx, cancel := context.WithTimeout(ctx, unprepareTimeout)
	defer cancel()
	for {
		claimsChanged := p.dra.ClaimsChanged()
		slaves, changed, broken := p.cache.read()
		_, running := slaves[name]
		if state, known := p.dra.CachedClaim(name); broken != nil || !running && (!known || state != dra.Allocated) {
			return nil
		}
		select {
		case <-changed:
		case <-claimsChanged:
		case <-ctx.Done():
			advice := "check the kubelet and the log of NVIDIA's DRA driver"
			if !running {
				advice = "check kube-controller-manager, which deallocates it"
			} else if !p.dra.DriverRuns() {
				advice = "start NVIDIA's DRA driver, which must unprepare it"
			}
			return api.Errorf(api.ErrUnavailable, "slave pod %s is deleted, but its claim still has its GPUs: %s", name, advice)
		}
	}
}

// awaitReleased waits until a deleted slave pod has left both the cache and the kubelet's allocations.
func (p *Pool) awaitReleased(ctx context.Context, name string, list func(context.Context) (Allocations, error)) error {
	ctx, cancel := context.WithTimeout(ctx, releaseTimeout)
	defer cancel()
	for {
		slaves, changed, broken := p.cache.read()
		if _, cached := slaves[name]; !cached || broken != nil {
			break
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return api.Errorf(api.ErrUnavailable, "slave pod %s is deleted but still listed: check it for finalizers", name)
		}
	}
	onTimeout := "the kubelet still has the deleted slave pod " + name + ": check that the kubelet reaches the API server"
	return p.pollAllocations(ctx, list, onTimeout, func(allocations Allocations) (bool, error) { return len(allocations.Of(name)) == 0, nil })
}
