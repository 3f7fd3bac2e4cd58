package quota

import (
	"context"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// A cluster that lacks the CRD is asked again after idleProbe while GPUs are attached, or after requestProbe if a request needs to know.
const (
	idleProbe    = 10 * time.Second
	requestProbe = 2 * time.Second
)

// isNotInstalled reports whether an error means that the cluster has no CRD, or was set up by a release that had none.
// RBAC is checked first, so the latter is a 403.
func isNotInstalled(err error) bool { return kube.IsNotServed(err) || apierrors.IsForbidden(err) }

// watch follows this node's objects until ctx ends.
func (c *Controller) watch(ctx context.Context) {
	for ctx.Err() == nil {
		following, stop := context.WithCancel(ctx)
		off, done := make(chan struct{}, 1), make(chan struct{})
		go func() {
			defer close(done)
			kube.Follow(following, c.deps.Cluster, c.collection(func() { stop(); async.Notify(off) }))
		}()
		select {
		case <-ctx.Done():
		case <-c.objects.relist:
		case <-off:
			c.awaitNextProbe(ctx)
		}
		stop()
		<-done
	}
}

func (c *Controller) awaitNextProbe(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
		case <-c.objects.relist:
		case <-time.After(wait.Jitter(idleProbe, 1)):
			if len(c.deps.Ledger.View().Attachments) == 0 {
				continue
			}
		}
		return
	}
}

func (c *Controller) collection(turnOff func()) kube.Collection[gpuattachment.GPUAttachment] {
	// A long node name is shortened in the label, so the selector can match another node's objects.
	isForeign := func(o gpuattachment.GPUAttachment) bool { return o.Spec.NodeName != c.deps.Cluster.NodeName() }
	return kube.Collection[gpuattachment.GPUAttachment]{
		Kind: gpuattachment.Kind, Path: gpuattachment.Path(""), Select: kube.SelectByNodeLabel,
		Listed: func(list []gpuattachment.GPUAttachment) {
			c.objects.replace(slices.DeleteFunc(list, isForeign))
			c.enqueueAll()
		},
		Changed: func(o *gpuattachment.GPUAttachment, gone bool) {
			if gone || isForeign(*o) {
				c.objects.forget(o)
				c.queue.Add(o.Namespace) // at once, since another node can now take the room
			} else {
				c.objects.store(o)
				c.queue.AddAfter(o.Namespace, syncDelay)
			}
		},
		Broken: func(err error) {
			if c.objects.fail(err); isNotInstalled(err) {
				c.locked(func() { clear(c.counted) })
				turnOff()
			}
		},
		Resumed: func() {},
	}
}
