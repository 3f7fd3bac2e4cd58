// Package setup creates what gpuhotplug needs in a cluster, writes one node's own credential, and undoes both.
package setup

import (
	"cmp"
	"context"
	"fmt"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

const (
	// DefaultCredential is where the daemon looks for its credential.
	DefaultCredential = "/etc/gpuhotplug/kubeconfig"
	// DefaultPriority is also the highest that Kubernetes allows outside its own classes.
	DefaultPriority = 1_000_000_000

	// WarnNoPolicy says that no admission policy confines the credential.
	WarnNoPolicy = "no-policy"
	// WarnLaterRelease says that the shared objects are a later release's, and were left alone.
	WarnLaterRelease = "later-release"
)

// Result describes a node that is set up.
type Result struct {
	Node       string `json:"node"`
	Credential string `json:"credential"`
	// ServiceAccount is the node's identity, as NAMESPACE/NAME. Deleting it revokes the credential.
	ServiceAccount string `json:"serviceAccount"`
	Priority       int32  `json:"priority"`
	// SelfService says that the credential is good for self-service, by this setup or an earlier one.
	SelfService bool          `json:"selfService"`
	Warnings    []api.Warning `json:"warnings,omitempty"`
}

// Run sets a node up, and can be repeated. It checks what it can before it changes the cluster,
// and replaces the credential only with one that the API server has accepted.
func Run(ctx context.Context, opts Options) (Result, error) {
	if err := opts.checkPriority(); err != nil {
		return Result{}, err
	}
	node, err := nodeName(cmp.Or(opts.Node, opts.LocalNode))
	if err != nil {
		return Result{}, err
	}
	admin, err := openAdmin(ctx, opts.Kubeconfig)
	if err != nil {
		return Result{}, err
	}
	credential, err := newCredential(opts, admin.Config())
	if err != nil {
		return Result{}, err
	}
	defer credential.discard()
	if !opts.BeforeJoin {
		if err := checkNode(ctx, admin, node); err != nil {
			return Result{}, err
		}
	}

	r := Result{Node: node, Credential: opts.Credential, ServiceAccount: kube.SystemNamespace + "/" + accountName(node)}
	withPolicies, err := r.prepareCluster(ctx, admin, opts)
	if err != nil {
		return Result{}, err
	}
	secret, err := ensureIdentity(ctx, admin, node)
	if err != nil {
		return Result{}, err
	}
	permissions := kube.Permissions()
	if opts.SelfService {
		permissions = append(permissions, kube.SelfServicePermissions()...)
	}
	daemon, err := credential.try(ctx, node, secret, permissions)
	if err != nil {
		return Result{}, err
	}
	if withPolicies && !awaitPolicy(ctx, daemon) {
		r.warn(WarnNoPolicy, "the API server does not enforce the admission policy, so %s: check its admission plugin ValidatingAdmissionPolicy", unconfined)
	}
	lacking, err := daemon.Missing(ctx, kube.SelfServicePermissions())
	if err != nil {
		return Result{}, err
	}
	r.SelfService = len(lacking) == 0
	return r, credential.install(node, secret)
}

const unconfined = "any node can touch every node's slave pods, and any pod can use their priority"

// prepareCluster applies everything but the node's identity.
func (r *Result) prepareCluster(ctx context.Context, admin *kube.Client, opts Options) (withPolicies bool, err error) {
	served, err := admin.ServesPolicies(ctx)
	if err != nil {
		return false, adminError("ask for ValidatingAdmissionPolicy", err)
	}
	if !served {
		r.warn(WarnNoPolicy, "the cluster has no ValidatingAdmissionPolicy, so %s: run setup again once it has Kubernetes 1.30", unconfined)
	}
	if r.Priority, err = ensurePriorityClass(ctx, admin, opts.Priority); err != nil {
		return false, err
	}
	withPolicies = served && !opts.NoPolicy
	applied, err := applyShared(ctx, admin, withPolicies)
	if err != nil {
		return false, err
	}
	if !applied {
		r.warn(WarnLaterRelease, "a later release has set this cluster up, so its roles and policies were left alone: to repair them, use that release")
	}
	if opts.SelfService {
		err = apply(ctx, admin, selfServiceGrant(r.Node), nil)
	}
	return withPolicies && applied, err
}

func (r *Result) warn(code, format string, args ...any) {
	r.Warnings = append(r.Warnings, api.Warning{Code: code, Message: fmt.Sprintf(format, args...)})
}
