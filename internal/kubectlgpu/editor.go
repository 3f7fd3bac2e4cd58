package kubectlgpu

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
)

// writeTimeout bounds a change of the pod, with its retries. An interrupt does not cancel one, or its outcome would be unknown.
const writeTimeout = 15 * time.Second

var errChanged = api.Errorf(api.ErrUnavailable, "someone else has changed the pod's request for GPUs: see `kubectl gpu explain`, then retry")

// editor changes a pod's annotations, and never overwrites a request that it has not seen.
type editor struct {
	cluster *cluster
	// pod is the newest version that we have read.
	pod *corev1.Pod
	// request is what we expect the pod to have. unconfirmed is what it has instead, if a write that failed took effect after all.
	request, unconfirmed request
	// replyID is that of our last write.
	replyID string
}

func (e *editor) refresh(ctx context.Context) error {
	pod, err := e.cluster.pod(ctx, podName{e.pod.Namespace, e.pod.Name})
	if errors.Is(err, api.ErrNotFound) || err == nil && pod.UID != e.pod.UID {
		return api.Errorf(api.ErrNotFound, "pod %s was deleted: name a running pod", e.pod.Name)
	} else if err == nil {
		e.pod = pod
	}
	return err
}

func (e *editor) isOurs() bool {
	current := requestOf(e.pod)
	return maps.Equal(current, e.request) || e.unconfirmed != nil && maps.Equal(current, e.unconfirmed)
}

// takeOver is a write that keeps the request, and also fails if another command has set a reply ID since the pod was read.
func (e *editor) takeOver(ctx context.Context) error {
	known := e.pod.Annotations[annotation.ReplyID]
	return e.writeIf(ctx, e.request, func() bool { return e.isOurs() && e.pod.Annotations[annotation.ReplyID] == known })
}

// write sets the request, and a new reply ID.
func (e *editor) write(ctx context.Context, r request) error { return e.writeIf(ctx, r, e.isOurs) }

func (e *editor) writeIf(ctx context.Context, r request, allowed func() bool) error {
	id := newID()
	err := e.patch(ctx, func() (request, error) {
		if !allowed() {
			return nil, errChanged
		}
		return r.with(annotation.ReplyID, id), nil
	})
	if err == nil {
		e.request, e.unconfirmed, e.replyID = r, nil, id
	} else if errors.Is(err, api.ErrUnavailable) && !errors.Is(err, errChanged) {
		e.unconfirmed, e.replyID = r, id
	}
	return err
}

// restoreReplyID puts our reply ID back after another command has asked for the status. A daemon that restarts replies only to the ID on the pod.
func (e *editor) restoreReplyID(ctx context.Context) {
	_ = e.patch(ctx, func() (request, error) { // the next poll tries again
		if !e.isOurs() || e.pod.Annotations[annotation.ReplyID] != "" {
			return nil, errChanged
		}
		return e.request.with(annotation.ReplyID, e.replyID), nil
	})
}

// release removes our reply ID, and replaces the request if it is still ours.
func (e *editor) release(ctx context.Context, leave request) error {
	if e.replyID == "" {
		return nil
	}
	err := e.patch(ctx, func() (request, error) {
		r, id := requestOf(e.pod), e.pod.Annotations[annotation.ReplyID]
		if e.isOurs() {
			r = leave
		} else if id == e.replyID && r[annotation.Wait] == e.request[annotation.Wait] { // whoever edited the request did not choose our limit
			r = r.with(annotation.Wait, "")
		}
		if id == e.replyID {
			id = ""
		}
		return r.with(annotation.ReplyID, id), nil
	})
	if errors.Is(err, api.ErrNotFound) {
		return nil
	}
	return err
}

// patch gives the pod the request and the reply ID that want returns. It calls want again if the pod has changed since it was read.
func (e *editor) patch(ctx context.Context, want func() (request, error)) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
	defer cancel()
	for {
		r, err := want()
		if err != nil {
			return err
		}
		pod, err := e.cluster.patchRequest(ctx, e.pod, r, false)
		if err == nil {
			e.pod = pod
			return nil
		} else if !apierrors.IsConflict(err) {
			return err
		}
		if err := e.refresh(ctx); err != nil {
			return err
		}
	}
}

// patchRequest replaces all of our annotations. Unless it is a dry run, it fails with a conflict if the pod has changed.
func (c *cluster) patchRequest(ctx context.Context, pod *corev1.Pod, r request, dryRun bool) (*corev1.Pod, error) {
	annotations := map[string]*string{}
	for _, key := range append(annotation.RequestKeys(), annotation.ReplyID) {
		annotations[key] = nil
	}
	for key, value := range r {
		annotations[key] = &value
	}
	pods, metadata := collection{"pods", pod.Namespace}, map[string]any{"annotations": annotations}
	call := pods.on(c.client.Patch(types.MergePatchType)).Suffix(pod.Name)
	if dryRun {
		call.Param("dryRun", metav1.DryRunAll)
	} else {
		metadata["resourceVersion"] = pod.ResourceVersion
	}
	body, _ := json.Marshal(map[string]any{"metadata": metadata}) // maps of strings always encode
	var patched corev1.Pod
	return &patched, pods.failure("patch", decode(call.Body(body).Do(ctx), &patched))
}
