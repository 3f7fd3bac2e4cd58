package kube

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
)

const policyResource = "validatingadmissionpolicies"

// Permission is one thing that a credential may do. An empty Namespace or Name means all.
type Permission struct {
	Verb, Group, Resource, Namespace, Name string
}

// String formats the permission as the arguments of `kubectl auth can-i`.
func (p Permission) String() string {
	text := p.Verb + " " + p.Resource
	if p.Group != "" {
		text += "." + p.Group
	}
	if p.Name != "" {
		text += "/" + p.Name
	}
	if p.Namespace != "" {
		text += " -n " + p.Namespace
	}
	return text
}

// WithVerbs returns a copy of the permission for each verb.
func (p Permission) WithVerbs(verbs ...string) (list []Permission) {
	for _, p.Verb = range verbs {
		list = append(list, p)
	}
	return list
}

// PolicyGroup is the API group of admission policies. Its Go package would add half a megabyte to the daemon.
const PolicyGroup = "admissionregistration.k8s.io"

// Permissions returns the permissions that the daemon needs. Setup builds its roles from this list.
func Permissions() []Permission {
	list := append(Permission{Resource: "pods", Namespace: SlaveNamespace}.WithVerbs("create", "get", "list", "watch", "patch", "delete"),
		Permission{Verb: "get", Resource: "pods"},
		Permission{Verb: "get", Resource: "nodes"},
		Permission{Verb: "create", Resource: "events"},
		Permission{Verb: "get", Resource: "namespaces", Name: SlaveNamespace},
	)
	list = slices.Concat(list, QuotaPermissions(), DRAPermissions())
	for _, name := range Policies() {
		list = append(list,
			Permission{Verb: "get", Group: PolicyGroup, Resource: policyResource, Name: name},
			Permission{Verb: "get", Group: PolicyGroup, Resource: "validatingadmissionpolicybindings", Name: name})
	}
	return list
}

// QuotaPermissions returns the part of [Permissions] that is for GPUAttachments. Without it the daemon works, but obeys no quota.
func QuotaPermissions() []Permission {
	objects := Permission{Group: gpuattachment.Group, Resource: gpuattachment.Resource}
	return append(objects.WithVerbs("create", "list", "watch", "update", "delete"), Permission{Verb: "list", Resource: "resourcequotas"})
}

// SelfServicePermissions returns the additional permissions that self-service needs. RBAC cannot confine a list of pods to one node,
// so only `setup --self-service` grants them.
func SelfServicePermissions() []Permission {
	return slices.Concat(Permission{Resource: "pods"}.WithVerbs("list", "watch"), Permission{Resource: "namespaces"}.WithVerbs("get", "list", "watch"))
}

// Missing returns the permissions that the client lacks.
func (c *Client) Missing(ctx context.Context, permissions []Permission) (missing []Permission, err error) {
	reviews := make([]authorizationv1.SelfSubjectAccessReview, len(permissions))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(4)
	for i, p := range permissions {
		reviews[i].Spec.ResourceAttributes = &authorizationv1.ResourceAttributes{
			Verb: p.Verb, Group: p.Group, Resource: p.Resource, Namespace: p.Namespace, Name: p.Name,
		}
		group.Go(func() error {
			return c.Create(ctx, "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", reviews[i], &reviews[i])
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	for i, review := range reviews {
		if !review.Status.Allowed {
			missing = append(missing, permissions[i])
		}
	}
	return missing, nil
}

// ServesPolicies reports whether the cluster has ValidatingAdmissionPolicy, as it does from Kubernetes 1.30.
func (c *Client) ServesPolicies(ctx context.Context) (bool, error) {
	var served metav1.APIResourceList
	err := c.Get(ctx, "/apis/"+PolicyGroup+"/v1", &served)
	return slices.ContainsFunc(served.APIResources, func(r metav1.APIResource) bool { return r.Name == policyResource }), err
}
