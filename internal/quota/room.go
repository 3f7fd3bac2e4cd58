package quota

import (
	"context"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// Exceeded says that a quota has no room for a request. Its kind is [api.ErrDenied], and a tenant may read its message.
type Exceeded struct {
	// Reason names the quota.
	Reason, Advice string
}

func (e *Exceeded) Error() string { return e.Reason + ": " + e.Advice }

func (e *Exceeded) Unwrap() error { return api.Errorf(api.ErrDenied, "%s", e.Error()) }

const freeOne = "return one of the namespace's GPUs, wait for room, or ask an administrator to raise the quota"

// asExceeded returns a quota's refusal among an error's causes, or nil. That of the admission has no status code of its own.
func asExceeded(err error) *Exceeded {
	if exceeded, ok := errors.AsType[*Exceeded](err); ok {
		return exceeded
	}
	status, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok || !apierrors.IsForbidden(status) {
		return nil
	}
	_, reason, _ := strings.Cut(status.Error(), "is forbidden: ")
	if strings.HasPrefix(reason, "exceeded quota") || strings.HasPrefix(reason, "status unknown for quota") {
		return &Exceeded{Reason: reason, Advice: freeOne}
	}
	return nil
}

// quotas returns the ResourceQuotas that cap a namespace's objects.
func (c *Controller) quotas(ctx context.Context, namespace string) (capping []corev1.ResourceQuota, _ error) {
	var list corev1.ResourceQuotaList
	if err := c.get(ctx, kube.Path("api", "v1", "namespaces", namespace, "resourcequotas"), &list); err != nil {
		return nil, err
	}
	for _, q := range list.Items {
		// The admission goes by the status. A quota with scopes applies only to pods and volume claims.
		if _, caps := q.Status.Hard[gpuattachment.QuotaKey]; caps && len(q.Spec.Scopes) == 0 && q.Spec.ScopeSelector == nil {
			capping = append(capping, q)
		}
	}
	return capping, nil
}

func (c *Controller) get(ctx context.Context, path string, into any) error {
	client, _, err := c.deps.Cluster.Connect(ctx)
	if err == nil {
		err = client.Get(ctx, path, into)
	}
	if err != nil {
		return kube.Unexpected(err)
	}
	return nil
}

// checkRoom fails if a quota has no room for n more objects. used says how many count against a quota.
func checkRoom(quotas []corev1.ResourceQuota, n int, used func(corev1.ResourceQuota) int) *Exceeded {
	for _, q := range quotas {
		hard := q.Status.Hard[gpuattachment.QuotaKey]
		if _, known := q.Status.Used[gpuattachment.QuotaKey]; !known {
			return &Exceeded{
				Reason: fmt.Sprintf("ResourceQuota %s of namespace %s has not counted its GPUAttachments yet", q.Name, q.Namespace),
				Advice: "retry, since that takes up to 5 minutes after the CRD is installed",
			}
		}
		if hard.CmpInt64(int64(used(q)+n)) < 0 {
			return &Exceeded{
				Reason: fmt.Sprintf("ResourceQuota %s allows namespace %s a total of %v hot-plugged GPUs, of which its pods have or wait for %d, and this asks for %d more",
					q.Name, q.Namespace, &hard, used(q), n),
				Advice: freeOne,
			}
		}
	}
	return nil
}

// charged is the count by which the admission decides. After a delete it stays too high for a moment.
func charged(q corev1.ResourceQuota) int {
	used := q.Status.Used[gpuattachment.QuotaKey]
	return int(used.Value())
}

// countConfirmed counts a namespace's objects on all nodes, apart from those of attaches that may still fail.
func (c *Controller) countConfirmed(ctx context.Context, namespace string) (confirmed int, _ error) {
	var list gpuattachment.List
	err := c.get(ctx, gpuattachment.Path(namespace), &list)
	for _, o := range list.Items {
		if o.Status.State != api.StateReserving {
			confirmed++
		}
	}
	return confirmed, err
}

// recount fails if the namespace has more objects than a quota allows, now that n have been created. The admission can let too many pass:
// after a delete, the quota controller overwrites the count with that of its own cache, which may lack the newest objects.
// Of two requests that create and then count, at least one sees the other's objects.
func (c *Controller) recount(ctx context.Context, namespace string, quotas []corev1.ResourceQuota, n int) error {
	if len(quotas) == 0 {
		return nil
	}
	var list gpuattachment.List
	if err := c.get(ctx, gpuattachment.Path(namespace), &list); err != nil {
		return err
	}
	if exceeded := checkRoom(quotas, n, func(corev1.ResourceQuota) int { return len(list.Items) - n }); exceeded != nil {
		return exceeded
	}
	return nil
}

// DryRun fails if a namespace's quota has no room for more GPUs now. It creates nothing, and works without [Controller.Run].
func (c *Controller) DryRun(ctx context.Context, namespace string, count int) error {
	quotas, err := c.quotas(ctx, namespace)
	exceeded := checkRoom(quotas, count, charged)
	if exceeded != nil { // a quota outlives the CRD
		err = c.get(ctx, gpuattachment.Path(namespace)+"?limit=1", nil)
	}
	switch {
	case isNotInstalled(err):
		return nil
	case err == nil && exceeded != nil:
		return exceeded
	}
	return err
}
