package reserve

import (
	"context"
	"errors"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

const exemptNamespace = "exempt the namespace " + kube.SlaveNamespace + " from it"

// refusedBySCC is what OpenShift says when none of its security context constraints admits a pod.
const refusedBySCC = "unable to validate against any security context constraint"

// explainCreateError adds the next step to the API server's reason for not creating a slave pod or its claim.
// Admission plugins have no status codes of their own, so we recognise them by their messages.
func explainCreateError(ctx context.Context, client *kube.Client, what string, err error) error {
	const lookForHang = "look for an admission webhook that hangs, and at etcd, then retry"
	switch timedOut := errors.Is(err, context.DeadlineExceeded); {
	case timedOut && ctx.Err() != nil:
		return api.Errorf(api.ErrUnavailable, "the API server did not create %s in time (%w): check the control plane, %s", what, ctx.Err(), lookForHang)
	case apierrors.IsTimeout(err), timedOut && client.Get(ctx, "/version", nil) == nil:
		return api.Errorf(api.ErrUnavailable, "the API server answers, but did not create %s in time: %s", what, lookForHang)
	}
	refused, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok {
		return err
	}
	says := func(phrase string) bool { return strings.Contains(refused.Error(), phrase) }
	advise := func(kind api.Kind, advice string) error {
		return api.Errorf(kind, "create %s: %w: %s", what, err, advice)
	}
	switch {
	case says(refusedBySCC):
		return advise(api.ErrDenied, "run `oc adm policy add-scc-to-user restricted-v2 -z default -n "+kube.SlaveNamespace+"`")
	case says("failed calling webhook") && (says("deadline exceeded") || says("Timeout exceeded")):
		return advise(api.ErrUnavailable, "repair the webhook that hangs, or "+exemptNamespace)
	case says("failed calling webhook"):
		return advise(api.ErrUnavailable, "repair the webhook, or "+exemptNamespace)
	case says("admission webhook"), says("ValidatingAdmissionPolicy") && !slices.ContainsFunc(kube.Policies(), func(ours string) bool { return says("'" + ours + "'") }):
		return advise(api.ErrDenied, exemptNamespace)
	case says("exceeded quota"), says("failed quota"), says("status unknown for quota"):
		return advise(api.ErrDenied, "raise or delete the quota; see `kubectl describe resourcequota -n "+kube.SlaveNamespace+"`")
	case says(" usage per "):
		return advise(api.ErrDenied, "change or delete the LimitRange; see `kubectl describe limitrange -n "+kube.SlaveNamespace+"`")
	case apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause):
		return kube.WithSetupHint(advise(api.ErrDenied, "wait until the namespace has gone"))
	case says("cannot create resource"):
		// A deleted namespace also shows up as this error: the Role is deleted with it, and RBAC is checked first.
		if gone := client.Get(ctx, kube.Path("api", "v1", "namespaces", kube.SlaveNamespace), nil); apierrors.IsNotFound(gone) {
			err = gone
		}
	case !errors.Is(err, api.ErrNotFound) && !errors.Is(err, api.ErrDenied):
		return advise(api.ErrUnavailable, "check the control plane, then retry")
	}
	return kube.WithSetupHint(api.Errorf(api.ErrDenied, "create %s: %w", what, err))
}
