package setup

import (
	"path"
	"slices"

	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

const (
	// revision must be raised with every change to the shared objects. While a fleet is being upgraded,
	// it keeps an older setup from removing what newer daemons need.
	revision    = 7
	revisionKey = "gpuhotplug.io/revision"
)

type object interface {
	metav1.Object
	runtime.Object
}

// sharedObjects returns the objects that all nodes share, except the PriorityClass. They are in the order in which to
// apply them: each comes after its dependencies, and the policies come before the permissions that they confine.
func sharedObjects(withPolicies bool) []object {
	objects := []object{slaveNamespace(), namespace(kube.SystemNamespace, "privileged"), crd()}
	if withPolicies {
		objects = append(objects, policies()...)
	}
	return slices.Concat(objects, sharedRoles())
}

func priorityClass(value *int32) object {
	if value == nil {
		value = new(int32(DefaultPriority))
	}
	return named(schedulingv1.SchemeGroupVersion, "PriorityClass", "", kube.PriorityClass, &schedulingv1.PriorityClass{
		Value:            *value,
		PreemptionPolicy: new(corev1.PreemptNever),
		Description:      "For the pods that reserve hot-plugged GPUs. They preempt nothing.",
	})
}

// slaveNamespace opts out of OpenShift's cluster-wide default node selector, which GPU nodes need not match.
// Other clusters ignore the annotation.
func slaveNamespace() object {
	ns := namespace(kube.SlaveNamespace, "restricted")
	ns.SetAnnotations(map[string]string{"openshift.io/node-selector": ""})
	return ns
}

// namespace returns a Namespace with a Pod Security level. The pods of the Helm chart need the level "privileged".
func namespace(name, level string) object {
	return named(corev1.SchemeGroupVersion, "Namespace", "", name, &corev1.Namespace{
		ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"pod-security.kubernetes.io/enforce": level}},
	})
}

func serviceAccount(namespace, name string) object {
	return named(corev1.SchemeGroupVersion, "ServiceAccount", namespace, name,
		&corev1.ServiceAccount{AutomountServiceAccountToken: new(false)})
}

func named(version schema.GroupVersion, kind, namespace, name string, o object) object {
	o.GetObjectKind().SetGroupVersionKind(version.WithKind(kind))
	o.SetNamespace(namespace)
	o.SetName(name)
	return o
}

func displayName(o object) string {
	return o.GetObjectKind().GroupVersionKind().Kind + " " + path.Join(o.GetNamespace(), o.GetName())
}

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
