package reserve

import (
	"context"
	"errors"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
)

// podInputs are the parts of a slave pod's manifest that must be fetched first.
type podInputs struct {
	node    *corev1.Node
	image   string
	options Options
	// checkedClass is the default DeviceClass, if that has been checked and can be used.
	checkedClass string
}

// Prefetch starts to fetch the inputs of a [Pool.CreateSlaves] that is about to follow. CreateSlaves uses the most
// recent prefetch, so its view of the Node is never older than the request that it serves.
func (p *Pool) Prefetch(ctx context.Context) {
	// Another request may use the result, so the fetch must not end with this one.
	p.prefetch.Start("", func() (podInputs, error) { return p.fetchInputs(context.WithoutCancel(ctx)) })
}

// takePrefetched returns the result of the latest Prefetch if it is fresh, and otherwise fetches again.
func (p *Pool) takePrefetched(ctx context.Context) (podInputs, error) {
	// A prefetch does not end with ctx, so it is awaited in the background.
	inputs, err := async.Call(ctx, func() (podInputs, error) {
		return p.prefetch.Take("", func() (podInputs, error) { return p.fetchInputs(ctx) })
	})
	if err != nil && ctx.Err() != nil {
		err = api.Errorf(api.ErrUnavailable, "the API server or the container runtime did not answer in time (%w): retry", ctx.Err())
	}
	return inputs, err
}

// fetchInputs fetches the inputs of a slave pod, and fails if the node must not get one.
func (p *Pool) fetchInputs(ctx context.Context) (inputs podInputs, err error) {
	inputs.options = p.options()
	var imageErr error
	var fetching sync.WaitGroup
	fetching.Go(func() { inputs.image, imageErr = inputs.options.Image(ctx) })
	if class := p.DeviceClass(Spec{}); class != "" {
		fetching.Go(func() {
			if p.dra.CheckClass(ctx, class) == nil { // otherwise a request for that class checks again, and gets the error
				inputs.checkedClass = class
			}
		})
	}
	inputs.node, err = p.cluster.Node(ctx)
	if fetching.Wait(); err == nil {
		err = errors.Join(refuseCordoned(inputs.node), refuseByNodeMetadata(inputs.node))
	}
	return inputs, errors.Join(err, imageErr)
}

// checkClass fails unless a DeviceClass exists and is supported. It does not ask the API server again about the class in inputs.
func (p *Pool) checkClass(ctx context.Context, inputs podInputs, class string) error {
	if class == inputs.checkedClass {
		return nil
	}
	return p.dra.CheckClass(ctx, class)
}

// refuseCordoned is needed because slave pods tolerate every taint, so the scheduler would place them on a cordoned node.
func refuseCordoned(node *corev1.Node) error {
	if node.Spec.Unschedulable {
		return api.Errorf(api.ErrDenied, "node %s is cordoned: run `kubectl uncordon %[1]s`, then retry", node.Name)
	}
	return nil
}

// Cordoned reports whether the node is marked unschedulable.
func (p *Pool) Cordoned(ctx context.Context) (bool, error) {
	node, err := p.cluster.Node(ctx)
	return err == nil && node.Spec.Unschedulable, err
}
