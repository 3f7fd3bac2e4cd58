package setup

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

const (
	settleTimeout  = 30 * time.Second
	settleInterval = 100 * time.Millisecond
)

func checkNode(ctx context.Context, admin *kube.Client, node string) error {
	err := admin.Get(ctx, kube.Path("api", "v1", "nodes", node), nil)
	if errors.Is(err, api.ErrNotFound) {
		return api.Errorf(api.ErrNotFound, "the cluster has no node %q: give --node this node's name from `kubectl get nodes`, "+
			"or add --before-join for a node that is yet to come", node)
	}
	return adminError("get node "+node, err)
}

// ensurePriorityClass returns the value that the class has. That and its policy are immutable, so it is not applied.
func ensurePriorityClass(ctx context.Context, admin *kube.Client, wanted *int32) (int32, error) {
	class := priorityClass(wanted)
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

// applyShared applies the shared objects, unless a later release has.
func applyShared(ctx context.Context, admin *kube.Client, withPolicies bool) (applied bool, err error) {
	var role metav1.PartialObjectMetadata
	if err := admin.Get(ctx, pathOf(sharedClusterRole()), &role); err != nil && !errors.Is(err, api.ErrNotFound) {
		return false, adminError("get "+title(sharedClusterRole()), err)
	}
	if theirs, _ := strconv.Atoi(role.Annotations[revisionKey]); theirs > revision {
		return false, nil
	}
	// Pods are refused until their account exists, and the controller that would create it takes its time.
	// It is not among what is printed: `kubectl apply` fails when it loses the race with that controller.
	return true, applyAll(ctx, admin, append(sharedObjects(withPolicies), serviceAccount(kube.SlaveNamespace, "default")))
}

func applyAll(ctx context.Context, admin *kube.Client, objects []object) error {
	for _, o := range objects {
		if err := apply(ctx, admin, o, nil); err != nil {
			return err
		}
	}
	return nil
}

func apply(ctx context.Context, admin *kube.Client, o object, into any) error {
	err := admin.Apply(ctx, pathOf(o), o, into)
	if apierrors.IsAlreadyExists(err) || apierrors.IsConflict(err) {
		// A controller, or another node's setup, created it in the same moment.
		err = admin.Apply(ctx, pathOf(o), o, into)
	}
	return adminError("apply "+title(o), err)
}

// remove deletes an object if it is there.
func remove(ctx context.Context, admin *kube.Client, o object) (found bool, err error) {
	err = admin.Delete(ctx, pathOf(o), metav1.DeleteOptions{})
	if errors.Is(err, api.ErrNotFound) || apierrors.IsConflict(err) { // a conflict is a namespace on its way out
		return false, nil
	}
	return err == nil, adminError("delete "+title(o), err)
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
