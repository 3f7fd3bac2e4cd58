package setup

import (
	"crypto/sha256"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

const (
	// systemNamespace holds the nodes' identities. It is apart from the slave pods' namespace,
	// because whoever can create a pod can mount the Secrets beside it.
	systemNamespace = "gpuhotplug-system"
	roleName        = "gpuhotplug"
)

type object interface {
	metav1.Object
	runtime.Object
}

// clusterObjects are shared by all nodes. Each comes after what it needs.
func clusterObjects() []object {
	daemons := []rbacv1.Subject{{APIGroup: rbacv1.GroupName, Kind: rbacv1.GroupKind, Name: "system:serviceaccounts:" + systemNamespace}}
	rbac := rbacv1.SchemeGroupVersion
	return []object{
		namespace(kube.SlaveNamespace),
		namespace(systemNamespace),
		// Pods are refused until this exists, and the controller that would create it takes its time.
		serviceAccount(kube.SlaveNamespace, "default"),
		named(rbac, "Role", kube.SlaveNamespace, roleName, &rbacv1.Role{Rules: []rbacv1.PolicyRule{
			{APIGroups: []string{""}, Resources: []string{"pods"}, Verbs: []string{"create", "get", "list", "watch", "patch", "delete"}},
		}}),
		named(rbac, "RoleBinding", kube.SlaveNamespace, roleName, &rbacv1.RoleBinding{
			RoleRef: rbacv1.RoleRef{APIGroup: rbac.Group, Kind: "Role", Name: roleName}, Subjects: daemons,
		}),
		named(rbac, "ClusterRole", "", roleName, &rbacv1.ClusterRole{Rules: []rbacv1.PolicyRule{
			{APIGroups: []string{""}, Resources: []string{"pods", "nodes"}, Verbs: []string{"get"}},
			{APIGroups: []string{""}, Resources: []string{"events"}, Verbs: []string{"create"}},
		}}),
		named(rbac, "ClusterRoleBinding", "", roleName, &rbacv1.ClusterRoleBinding{
			RoleRef: rbacv1.RoleRef{APIGroup: rbac.Group, Kind: "ClusterRole", Name: roleName}, Subjects: daemons,
		}),
	}
}

// nodeObjects are one node's identity. A token in a Secret does not expire, unlike one from TokenRequest.
func nodeObjects(account string) []object {
	return []object{serviceAccount(systemNamespace, account), tokenSecret(account)}
}

func tokenSecret(account string) object {
	return named(corev1.SchemeGroupVersion, "Secret", systemNamespace, account, &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{corev1.ServiceAccountNameKey: account}},
		Type:       corev1.SecretTypeServiceAccountToken,
	})
}

func priorityClass(value int32) object {
	return named(schedulingv1.SchemeGroupVersion, "PriorityClass", "", kube.PriorityClass, &schedulingv1.PriorityClass{
		Value:            value,
		PreemptionPolicy: new(corev1.PreemptNever),
		Description:      "For the pods that reserve hot-plugged GPUs. They preempt nothing.",
	})
}

func namespace(name string) object {
	return named(corev1.SchemeGroupVersion, "Namespace", "", name, &corev1.Namespace{
		ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"pod-security.kubernetes.io/enforce": "restricted"}},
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

// accountName has a prefix so that a node called "default" does not get the namespace's default account.
func accountName(node string) string {
	name := "node-" + node
	if len(name) <= validation.DNS1123SubdomainMaxLength {
		return name
	}
	sum := sha256.Sum256([]byte(node))
	return fmt.Sprintf("%s-%x", strings.TrimRight(name[:200], "."), sum[:16])
}
