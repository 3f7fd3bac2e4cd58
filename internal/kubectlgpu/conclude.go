package kubectlgpu

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
)

// The objects follow a change about 100 ms late. A node whose daemon writes none costs a command objectsTimeout.
const (
	objectsTimeout = time.Second
	objectsPoll    = 50 * time.Millisecond
)

// conclude ends an exchange, and prints its result or returns its failure.
func (a *app) conclude(ctx context.Context, x *exchange, result api.Result, leave request, failure error) error {
	if failure == nil {
		x.cluster.awaitObjects(ctx, x.pod, result.Attachments)
	}
	err := x.end(ctx, leave)
	if failure != nil && err != nil {
		return fmt.Errorf("%w; the pod's annotations could not be put back (%v), so check them with `%s`", failure, err, command("explain", x.pod)) //nolint:errorlint // the kind is that of failure
	} else if failure != nil {
		return failure
	}
	a.printResult(result)
	if err != nil {
		a.Notef("warning: the command's temporary annotations are still on the pod: %v", err)
	}
	return nil
}

// awaitObjects lets the objects catch up with a change, so that the user's next command sees it, and so does the namespace's quota.
func (c *cluster) awaitObjects(ctx context.Context, pod *corev1.Pod, changed []api.Attachment) {
	ctx, cancel := context.WithTimeout(ctx, objectsTimeout)
	defer cancel()
	for len(changed) > 0 {
		objects, err := c.attachmentsOf(ctx, pod)
		behind := slices.ContainsFunc(changed, func(want api.Attachment) bool {
			i := slices.IndexFunc(objects, func(o attachment) bool { return o.ID == want.ID })
			if want.State == api.StateDetached {
				return i >= 0
			}
			return i < 0 || objects[i].State != want.State || objects[i].ExpiresAt.Sub(want.ExpiresAt).Abs() > 2*time.Second
		})
		if err != nil || !behind || !async.Sleep(ctx, objectsPoll) {
			return
		}
	}
}
