package reserve

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// preparationAge is how long ago the node may have been read for a slave pod that is made now.
const preparationAge = 250 * time.Millisecond

// preparation is a call of prepare that was started ahead of time.
type preparation struct {
	started time.Time
	done    chan struct{}
	node    *corev1.Node
	image   string
	err     error
}

// Anticipate starts to fetch what a [Pool.Reserve] that follows at once will need.
func (p *Pool) Anticipate(ctx context.Context) {
	ahead := &preparation{started: time.Now(), done: make(chan struct{})}
	p.ahead.Store(ahead)
	go func() {
		defer close(ahead.done)
		ahead.node, ahead.image, ahead.err = p.prepare(context.WithoutCancel(ctx)) // another request may use it
	}()
}

// prepared takes the latest preparation, which no request that is in flight came after.
func (p *Pool) prepared(ctx context.Context) (*corev1.Node, string, error) {
	ahead := p.ahead.Swap(nil)
	if ahead == nil || time.Since(ahead.started) > preparationAge {
		return p.prepare(ctx)
	}
	<-ahead.done
	return ahead.node, ahead.image, ahead.err
}

// prepare returns the node and the image for a slave pod, unless the node takes none.
func (p *Pool) prepare(ctx context.Context) (node *corev1.Node, image string, err error) {
	if node, err = p.cluster.Node(ctx); err != nil {
		return nil, "", err
	}
	// Slave pods tolerate every taint, so the scheduler would not refuse them.
	if node.Spec.Unschedulable {
		return nil, "", api.Errorf(api.ErrDenied, "node %s is cordoned: run `kubectl uncordon %s`, then retry", node.Name, node.Name)
	}
	if err := refuseByNode(node); err != nil {
		return nil, "", err
	}
	image, err = p.options.Image(ctx)
	return node, image, err
}

// Cordoned reports whether the node takes no new pods.
func (p *Pool) Cordoned(ctx context.Context) (bool, error) {
	node, err := p.cluster.Node(ctx)
	return err == nil && node.Spec.Unschedulable, err
}
