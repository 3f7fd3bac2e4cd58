// Package setup installs and uninstalls gpuhotplug's objects in a cluster, and each node's own credential.
package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

const (
	// DefaultCredential is where the daemon looks for its credential.
	DefaultCredential = "/etc/gpuhotplug/kubeconfig"
	// Stdout, as the credential's path, makes [Run] return the credential instead of writing it.
	Stdout = "-"
	// DefaultPriority is the priority of slave pods. It is the highest that Kubernetes allows outside its system classes.
	DefaultPriority = 1_000_000_000

	// WarnNoPolicy says that no admission policy confines the credential.
	WarnNoPolicy = "no-policy"
	// WarnLaterRelease says that a later release created the shared objects, so they were left unchanged.
	WarnLaterRelease = "later-release"
	// WarnNotChecked says that the credential could not be checked in the way that the node will use it.
	WarnNotChecked = "not-checked"
	// WarnAddress says that the credential works, but that its address may not last or may not suit the node.
	WarnAddress = "address"
)

// Result describes a node that is set up.
type Result struct {
	Node       string `json:"node"`
	Credential string `json:"credential"`
	// Kubeconfig is the credential's content. It is set only if Credential is [Stdout].
	Kubeconfig []byte `json:"-"`
	// Server is the API server's address in the credential.
	Server string `json:"server"`
	// ServiceAccount is the node's identity, as NAMESPACE/NAME. Deleting it revokes the credential.
	ServiceAccount string `json:"serviceAccount"`
	Priority       int32  `json:"priority"`
	// SelfService is true if the credential has the self-service permissions, from this setup or an earlier one.
	SelfService bool          `json:"selfService"`
	Warnings    []api.Warning `json:"warnings,omitempty"`
}

// Run sets a node up, and is idempotent. It validates what it can before it changes the cluster,
// and replaces the credential only with one that the API server has accepted.
func Run(ctx context.Context, opts Options) (Result, error) {
	node, nameErr := nodeName(cmp.Or(opts.Node, opts.LocalNode))
	if err := errors.Join(opts.checkPriority(), opts.checkServer(), nameErr); err != nil {
		return Result{}, err
	}
	admin, err := openAdmin(ctx, opts)
	if err != nil {
		return Result{}, err
	}
	cluster, err := adminCluster(admin.Config())
	if err != nil {
		return Result{}, err
	}
	if opts.Credential == Stdout {
		return setUp(ctx, admin, cluster, node, opts)
	}
	file, err := newCredentialFile(opts)
	if err != nil {
		return Result{}, err
	}
	defer file.discard()
	result, err := setUp(ctx, admin, cluster, node, opts)
	if err != nil {
		return Result{}, err
	}
	err = file.install(result.Kubeconfig)
	result.Kubeconfig = nil
	return result, err
}

// setUp makes the changes in the cluster, and returns the checked credential in the result.
func setUp(ctx context.Context, admin *kube.Client, cluster *clientcmdapi.Cluster, node string, opts Options) (Result, error) {
	if !opts.BeforeJoin {
		if err := checkNode(ctx, admin, node); err != nil {
			return Result{}, err
		}
	}
	prepared, err := prepareCluster(ctx, admin, node, opts)
	if err != nil {
		return Result{}, err
	}
	secret, err := ensureIdentity(ctx, admin, node, opts.BeforeJoin)
	if err != nil {
		return Result{}, err
	}
	token, clusterCA := string(secret.Data[corev1.ServiceAccountTokenKey]), secret.Data[corev1.ServiceAccountRootCAKey]
	chosen, err := prober{
		admin: admin, node: node, token: token, adminAddress: addressOf(fromAdmin, cluster, clusterCA), clusterCA: clusterCA, onNode: opts.isLocal(node),
	}.choose(ctx, opts)
	if err != nil {
		return Result{}, err
	}
	var checker permissionChecker = tokenReviewer{admin: admin, token: token}
	if chosen.daemon != nil {
		checker = chosen.daemon
	}
	selfService, err := checkPermissions(ctx, checker, opts.SelfService)
	if err != nil {
		return Result{}, fmt.Errorf("the new credential does not work, so none was written: %w: run setup again, "+
			"or delete ServiceAccount %s/%s to get a new token", err, kube.SystemNamespace, accountName(node))
	}
	warnings := slices.Concat(prepared.warnings, chosen.warnings)
	if prepared.policiesApplied && chosen.daemon != nil && !awaitPolicy(ctx, chosen.daemon) {
		warnings = append(warnings, api.Warning{Code: WarnNoPolicy,
			Message: "the API server does not enforce the admission policy, so " + noPolicyRisk + ": check its admission plugin ValidatingAdmissionPolicy"})
	}
	if err := ctx.Err(); err != nil { // An interrupted check looks like a rejection by the policy.
		return Result{}, err
	}
	text, err := renderCredential(node, token, chosen.address)
	return Result{
		Node: node, Credential: opts.Credential, Kubeconfig: text, Server: chosen.server, ServiceAccount: kube.SystemNamespace + "/" + accountName(node),
		Priority: prepared.priority, SelfService: selfService, Warnings: warnings,
	}, err
}

// checkPermissions waits until the token has the daemon's permissions, and reports whether it has those for self-service too.
func checkPermissions(ctx context.Context, checker permissionChecker, wantSelfService bool) (selfService bool, err error) {
	permissions := kube.Permissions()
	if wantSelfService {
		permissions = append(permissions, kube.SelfServicePermissions()...)
	}
	if err := awaitPermissions(ctx, checker, permissions); err != nil {
		return false, err
	}
	missing, err := checker.Missing(ctx, kube.SelfServicePermissions())
	return len(missing) == 0, err
}

// noPolicyRisk is what can happen without the admission policies.
const noPolicyRisk = "any node can touch every node's slave pods and GPUAttachments, claim any node's devices, and any pod can use the slave pods' priority"

// preparedCluster is the result of prepareCluster.
type preparedCluster struct {
	priority        int32
	policiesApplied bool
	warnings        []api.Warning
}

// prepareCluster applies everything except the node's identity.
func prepareCluster(ctx context.Context, admin *kube.Client, node string, opts Options) (preparedCluster, error) {
	served, err := admin.ServesPolicies(ctx)
	if err != nil {
		return preparedCluster{}, adminError("check for ValidatingAdmissionPolicy", err)
	}
	var warnings []api.Warning
	if !served {
		warnings = append(warnings, api.Warning{Code: WarnNoPolicy,
			Message: "the cluster has no ValidatingAdmissionPolicy, so " + noPolicyRisk + ": run setup again once it has Kubernetes 1.30"})
	}
	priority, err := ensurePriorityClass(ctx, admin, opts.Priority)
	if err != nil {
		return preparedCluster{}, err
	}
	withPolicies := served && !opts.NoPolicy
	applied, err := applyShared(ctx, admin, withPolicies)
	if err != nil {
		return preparedCluster{}, err
	}
	if !applied {
		warnings = append(warnings, api.Warning{Code: WarnLaterRelease,
			Message: "a later release has set this cluster up, so its roles and policies were left alone: to repair them, use that release"})
	}
	if opts.SelfService {
		if err := apply(ctx, admin, selfServiceGrant(node), nil); err != nil {
			return preparedCluster{}, err
		}
	}
	return preparedCluster{priority: priority, policiesApplied: withPolicies && applied, warnings: warnings}, nil
}
