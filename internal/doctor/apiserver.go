package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// apiServer checks that the API server accepts the credential, and returns this node's Node object.
func (c checker) apiServer(ctx context.Context, client *kube.Client) (*corev1.Node, findings) {
	node, err := c.parts.Cluster.Node(ctx)
	if apierrors.IsUnauthorized(err) {
		return nil, fail("the API server does not accept the credential (Unauthorized), which may have been revoked", advice.NewCredential())
	} else if err != nil {
		return nil, fail(explain(err))
	}
	return node, ok("%s knows this node as %s", client.Config().Host, node.Name)
}

func permissions(ctx context.Context, client *kube.Client) findings {
	// An attach works without the permissions for policies and quotas. Their own checks warn if those are missing.
	needed := slices.DeleteFunc(kube.Permissions(), func(p kube.Permission) bool {
		return p.Group == kube.PolicyGroup || slices.Contains(kube.QuotaPermissions(), p) || slices.Contains(kube.DRAPermissions(), p)
	})
	found := requirePermissions(ctx, client, "the daemon", needed, advice.Setup())
	if found[0].Status != api.CheckOK {
		return found
	}
	return draPermissions(ctx, client).or(found)
}

// draPermissions only warns, because a node with the device plugin needs none of them. On a node with DRA, the daemon's own error names what is missing.
func draPermissions(ctx context.Context, client *kube.Client) findings {
	missing, err := client.Missing(ctx, kube.DRAPermissions())
	if err != nil {
		return warn(explain(err))
	} else if len(missing) > 0 {
		return warn("the credential lacks what the daemon needs on a node with DRA: "+listPermissions(missing), advice.Setup())
	}
	return nil
}

func selfService(ctx context.Context, client *kube.Client) findings {
	return requirePermissions(ctx, client, "self-service", kube.SelfServicePermissions(), advice.SetupSelfService())
}

func requirePermissions(ctx context.Context, client *kube.Client, who string, needed []kube.Permission, remedy string) findings {
	missing, err := client.Missing(ctx, needed)
	if err != nil {
		return fail(explain(err))
	}
	if len(missing) == 0 {
		return ok("the credential has all that %s needs", who)
	}
	return fail(fmt.Sprintf("the credential lacks what %s needs: %s", who, listPermissions(missing)), remedy)
}

func listPermissions(permissions []kube.Permission) string {
	var list []string
	for _, p := range permissions {
		list = append(list, p.String())
	}
	return strings.Join(list, ", ")
}

func admissionPolicy(ctx context.Context, client *kube.Client) findings {
	const risk = ". Without all the policies, one node's credential can touch another's slave pods and GPUAttachments and claim its devices, tenants can use their PriorityClass, and the descheduler can evict them"
	served, err := client.ServesPolicies(ctx)
	if err != nil {
		return warn(explain(err))
	}
	if !served {
		return warn("the cluster has no ValidatingAdmissionPolicy"+risk, "upgrade it to Kubernetes 1.30 or later, then "+advice.Setup())
	}
	var missing, forbidden []string
	for _, name := range kube.Policies() {
		for _, kind := range []struct{ resource, name string }{{"validatingadmissionpolicies", "ValidatingAdmissionPolicy"}, {"validatingadmissionpolicybindings", "ValidatingAdmissionPolicyBinding"}} {
			err := client.Get(ctx, kube.Path("apis", kube.PolicyGroup, "v1", kind.resource, name), nil)
			if apierrors.IsNotFound(err) {
				missing = append(missing, kind.name+" "+name)
			} else if apierrors.IsForbidden(err) { // An earlier release, which had fewer policies, may have set up the cluster.
				forbidden = append(forbidden, kind.name+" "+name)
			} else if err != nil {
				return warn(explain(kube.WithSetupHint(err)))
			}
		}
	}
	var problems []string
	if len(missing) > 0 {
		problems = append(problems, "the cluster lacks "+strings.Join(missing, " and "))
	}
	if len(forbidden) > 0 {
		problems = append(problems, "the credential may not read "+strings.Join(forbidden, " and ")+", which the cluster probably lacks")
	}
	if len(problems) > 0 {
		return warn(strings.Join(problems, "; ")+risk, advice.Setup())
	}
	return ok("%s are in force", strings.Join(kube.Policies(), ", "))
}
