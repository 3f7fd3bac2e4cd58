package setup

import (
	"context"
	"errors"
	"fmt"
	"path"
	"time"

	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

const (
	settleTimeout  = 30 * time.Second
	settleInterval = 100 * time.Millisecond
)

func checkNode(ctx context.Context, admin *kube.Client, node string) error {
	err := admin.Get(ctx, nodePath(node), nil)
	if errors.Is(err, api.ErrNotFound) {
		return api.Errorf(api.ErrNotFound, "the cluster has no node %q: give --node this node's name from `kubectl get nodes`", node)
	}
	return adminError("get node "+node, err)
}

// ensurePriorityClass returns the value that the class has. That and its policy are immutable, so it is not applied.
func ensurePriorityClass(ctx context.Context, admin *kube.Client, wanted *int32) (int32, error) {
	class := priorityClass(DefaultPriority)
	if wanted != nil {
		class = priorityClass(*wanted)
	}
	var got schedulingv1.PriorityClass
	err := admin.Create(ctx, path.Dir(pathOf(class)), class, &got)
	if apierrors.IsAlreadyExists(err) {
		err = admin.Get(ctx, pathOf(class), &got)
	}
	const remedy = "run `kubectl delete priorityclass " + kube.PriorityClass + "` and then setup again"
	switch {
	case err != nil:
		return 0, adminError("create PriorityClass "+kube.PriorityClass, err)
	case got.PreemptionPolicy == nil || *got.PreemptionPolicy != corev1.PreemptNever:
		return 0, api.Errorf(api.ErrInvalid, "PriorityClass %s exists and would let slave pods preempt others: %s", got.Name, remedy)
	case wanted != nil && *wanted != got.Value:
		return 0, api.Errorf(api.ErrInvalid, "PriorityClass %s has the value %d, which cannot be changed to %d: leave out --priority, or %s",
			got.Name, got.Value, *wanted, remedy)
	}
	return got.Value, nil
}

func apply(ctx context.Context, admin *kube.Client, o object) error {
	err := admin.Apply(ctx, pathOf(o), o, nil)
	if apierrors.IsAlreadyExists(err) || apierrors.IsConflict(err) {
		// A controller, or another node's setup, created it in the same moment.
		err = admin.Apply(ctx, pathOf(o), o, nil)
	}
	return adminError(fmt.Sprintf("apply %s %s", o.GetObjectKind().GroupVersionKind().Kind, path.Join(o.GetNamespace(), o.GetName())), err)
}

// awaitToken returns the account's Secret once the controller manager has filled it in.
func awaitToken(ctx context.Context, admin *kube.Client, account string) (*corev1.Secret, error) {
	var secret corev1.Secret
	err := settle(ctx, func() error {
		if err := admin.Get(ctx, pathOf(tokenSecret(account)), &secret); err != nil {
			return adminError("get Secret "+path.Join(systemNamespace, account), err)
		}
		if len(secret.Data[corev1.ServiceAccountTokenKey]) == 0 {
			return api.Errorf(api.ErrUnavailable, "Secret %s/%s was given no token: check that kube-controller-manager runs, then run setup again",
				systemNamespace, account)
		}
		return nil
	})
	return &secret, err
}

// settle repeats try until it succeeds, and otherwise returns its last error.
func settle(ctx context.Context, try func() error) error {
	deadline := time.After(settleTimeout)
	for {
		err := try()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return err
		case <-deadline:
			return err
		case <-time.After(settleInterval):
		}
	}
}

func adminError(operation string, err error) error {
	switch {
	case err == nil:
		return nil
	case apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause):
		return api.Errorf(api.ErrUnavailable, "%s: %w: wait until the namespace is gone, then run setup again", operation, err)
	case apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err):
		return fmt.Errorf("%s: %w: give --kubeconfig the file of a cluster admin", operation, err)
	default:
		return fmt.Errorf("%s: %w", operation, err)
	}
}

func nodePath(node string) string { return kube.Path("api", "v1", "nodes", node) }

func pathOf(o object) string {
	resource, _ := meta.UnsafeGuessKindToResource(o.GetObjectKind().GroupVersionKind())
	segments := []string{"api", resource.Version}
	if resource.Group != "" {
		segments = []string{"apis", resource.Group, resource.Version}
	}
	if o.GetNamespace() != "" {
		segments = append(segments, "namespaces", o.GetNamespace())
	}
	return kube.Path(append(segments, resource.Resource, o.GetName())...)
}
