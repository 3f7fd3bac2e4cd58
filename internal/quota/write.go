package quota

import (
	"context"
	"errors"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
)

// errChanged says that somebody else has just changed or deleted an object. The watch will report that.
var errChanged = api.Errorf(api.ErrUnavailable, "a GPUAttachment was changed by somebody else: retry")

func objectLabels(g gpu) map[string]string {
	return labels.Merge(g.labels.Map(), labels.Set{kube.NodeKey: kube.LabelValue(g.spec.NodeName)})
}

// write creates or updates a GPU's object, and returns it.
func (c *Controller) write(ctx context.Context, namespace string, g gpu) (*gpuattachment.GPUAttachment, error) {
	client, _, err := c.deps.Cluster.Connect(ctx)
	if err != nil {
		return nil, err
	}
	// The name is random, because a create that fails as a duplicate is still charged to the quota for minutes.
	next := gpuattachment.GPUAttachment{ObjectMeta: metav1.ObjectMeta{Name: "gpu-" + ledger.NewID()[:10]}}
	if g.object != nil {
		next = *g.object
	}
	next.APIVersion, next.Kind, next.Spec, next.Status = gpuattachment.APIVersion, gpuattachment.Kind, g.spec, g.status
	if next.Labels = objectLabels(g); g.isOwned() {
		next.Labels = labels.Merge(g.object.Labels, next.Labels)
	} else if next.OwnerReferences, err = c.ownerOf(ctx, namespace, g); err != nil {
		return nil, err
	}
	var written gpuattachment.GPUAttachment
	if g.object == nil {
		err = client.Create(ctx, gpuattachment.Path(namespace), next, &written)
	} else if err = client.Update(ctx, gpuattachment.Path(namespace)+kube.Path(next.Name), next, &written); apierrors.IsConflict(err) {
		return nil, errChanged
	} else if errors.Is(err, api.ErrNotFound) {
		c.objects.forget(g.object)
		return nil, errChanged
	}
	if err != nil {
		return nil, err
	} else if written.UID == "" {
		return nil, kube.Unexpected(nil)
	}
	c.objects.store(&written)
	c.objects.edit(&written, func(o *cachedObject) { o.used = true })
	return &written, nil
}

// ownerOf returns the GPU's pod, so that the garbage collector removes the object even if this daemon is gone.
// A pod that is being deleted can keep its GPU for as long as its owner likes, and `kubectl delete --cascade=foreground` removes
// its objects at once. Those are therefore created again with the Node as their owner.
func (c *Controller) ownerOf(ctx context.Context, namespace string, g gpu) ([]metav1.OwnerReference, error) {
	owner := metav1.OwnerReference{APIVersion: "v1", Kind: "Pod", Name: g.spec.PodName}
	if g.request != nil && g.status.ID != "" { // an attempt has just read the pod
		owner.UID = types.UID(g.request.Pod.ObjectUID)
		return []metav1.OwnerReference{owner}, nil
	}
	switch uid, err := c.livePod(ctx, namespace, g); {
	case err != nil:
		return nil, err
	case uid != "":
		owner.UID = types.UID(uid)
		return []metav1.OwnerReference{owner}, nil
	}
	node, err := c.deps.Cluster.Node(ctx)
	if err != nil {
		return nil, err
	}
	return []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}}, nil
}

// livePod returns the UID of the GPU's pod, or "" if that pod is gone or is being deleted.
func (c *Controller) livePod(ctx context.Context, namespace string, g gpu) (string, error) {
	pod, _, err := c.deps.Cluster.Pod(ctx, namespace, g.spec.PodName)
	if pod.UID != g.spec.PodUID || pod.Terminating {
		return "", err
	}
	return pod.ObjectUID, nil
}

func (c *Controller) delete(ctx context.Context, o *gpuattachment.GPUAttachment) error {
	client, _, err := c.deps.Cluster.Connect(ctx)
	if err == nil {
		err = client.Delete(ctx, gpuattachment.Path(o.Namespace)+kube.Path(o.Name), metav1.DeleteOptions{})
	}
	if err != nil && !errors.Is(err, api.ErrNotFound) {
		return err
	}
	c.objects.forget(o)
	return nil
}
