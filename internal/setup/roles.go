package setup

import (
	"slices"
	"strconv"

	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

const (
	roleName        = "gpuhotplug"
	selfServiceRole = "gpuhotplug:self-service"
	// grantLabel marks the bindings that are not in [sharedObjects], so that an uninstall finds them.
	grantLabel = "gpuhotplug.io/grant"
)

func sharedRoles() []object {
	return []object{
		named(rbacv1.SchemeGroupVersion, "Role", kube.SlaveNamespace, roleName, &rbacv1.Role{Rules: rules(kube.Permissions(), kube.SlaveNamespace)}),
		slaveBinding(),
		clusterRole(selfServiceRole, kube.SelfServicePermissions()),
		readerRole(),
		sharedClusterRole(),
		clusterBinding(roleName, roleName, everyNode()),
	}
}

// slaveBinding allows the nodes to create slave pods.
func slaveBinding() object {
	return named(rbacv1.SchemeGroupVersion, "RoleBinding", kube.SlaveNamespace, roleName, &rbacv1.RoleBinding{
		RoleRef: rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "Role", Name: roleName}, Subjects: []rbacv1.Subject{everyNode()},
	})
}

// sharedClusterRole also carries the revision of all the shared objects, in an annotation.
func sharedClusterRole() object {
	role := clusterRole(roleName, kube.Permissions())
	role.SetAnnotations(map[string]string{revisionKey: strconv.Itoa(revision)})
	return role
}

// selfServiceGrant is a separate binding for each node, so that a setup without self-service leaves it unchanged.
func selfServiceGrant(node string) object {
	account := rbacv1.Subject{Kind: rbacv1.ServiceAccountKind, Namespace: kube.SystemNamespace, Name: accountName(node)}
	return withGrantLabel(clusterBinding(selfServiceRole+":"+account.Name, selfServiceRole, account))
}

func withGrantLabel(grant object) object {
	grant.SetLabels(map[string]string{grantLabel: "true"})
	return grant
}

func everyNode() rbacv1.Subject {
	return rbacv1.Subject{APIGroup: rbacv1.GroupName, Kind: rbacv1.GroupKind, Name: "system:serviceaccounts:" + kube.SystemNamespace}
}

func clusterRole(name string, permissions []kube.Permission) object {
	return named(rbacv1.SchemeGroupVersion, "ClusterRole", "", name, &rbacv1.ClusterRole{Rules: rules(permissions, "")})
}

func clusterBinding(name, role string, subject rbacv1.Subject) object {
	return named(rbacv1.SchemeGroupVersion, "ClusterRoleBinding", "", name, &rbacv1.ClusterRoleBinding{
		RoleRef: rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: role}, Subjects: []rbacv1.Subject{subject},
	})
}

// rules returns the RBAC rules for the permissions in a namespace, or for the cluster-wide permissions if namespace is "".
// Consecutive permissions that differ only in their verb share a rule.
func rules(permissions []kube.Permission, namespace string) (list []rbacv1.PolicyRule) {
	var last kube.Permission
	for _, p := range slices.DeleteFunc(permissions, func(p kube.Permission) bool { return p.Namespace != namespace }) {
		if last.Verb = p.Verb; last != p {
			list = append(list, rbacv1.PolicyRule{APIGroups: []string{p.Group}, Resources: []string{p.Resource}})
		}
		rule := &list[len(list)-1]
		if rule.Verbs = append(rule.Verbs, p.Verb); p.Name != "" {
			rule.ResourceNames = []string{p.Name}
		}
		last = p
	}
	return list
}
