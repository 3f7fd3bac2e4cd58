// Package setup creates what gpuhotplug needs in a cluster, and writes one node's own credential.
package setup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

const (
	// DefaultCredential is where the daemon looks for its credential.
	DefaultCredential = "/etc/gpuhotplug/kubeconfig"
	// DefaultPriority is also the highest that Kubernetes allows outside its own classes.
	DefaultPriority = 1_000_000_000
)

// Options say which node to set up, and how.
type Options struct {
	// Kubeconfig is the admin's. Only the server's address and CA are taken from it.
	Kubeconfig string
	// Node is the lower-cased hostname when empty, as for the kubelet.
	Node string
	// Priority is that of slave pods. Nil keeps the cluster's, or else uses [DefaultPriority].
	Priority *int32
	// Credential is the file to write.
	Credential string
}

// Result describes a node that is set up.
type Result struct {
	Node       string `json:"node"`
	Credential string `json:"credential"`
	// ServiceAccount is the node's identity, as NAMESPACE/NAME. Deleting it revokes the credential.
	ServiceAccount string `json:"serviceAccount"`
	Priority       int32  `json:"priority"`
}

// Run sets a node up, and can be repeated. It checks what it can before it changes the cluster,
// and replaces the credential only with one that the API server has accepted.
func Run(ctx context.Context, opts Options) (Result, error) {
	if opts.Priority != nil && *opts.Priority > DefaultPriority {
		return Result{}, api.Errorf(api.ErrInvalid, "--priority %d is more than Kubernetes allows: give at most %d", *opts.Priority, DefaultPriority)
	}
	node, err := nodeName(opts.Node)
	if err != nil {
		return Result{}, err
	}
	admin, err := openAdmin(opts.Kubeconfig)
	if err != nil {
		return Result{}, fileError(err, "give --kubeconfig the file of a cluster admin")
	}
	credential, err := newCredential(opts, admin.Config())
	if err != nil {
		return Result{}, err
	}
	defer credential.discard()

	if err := checkNode(ctx, admin, node); err != nil {
		return Result{}, err
	}
	priority, err := ensurePriorityClass(ctx, admin, opts.Priority)
	if err != nil {
		return Result{}, err
	}
	account := accountName(node)
	for _, o := range append(clusterObjects(), nodeObjects(account)...) {
		if err := apply(ctx, admin, o); err != nil {
			return Result{}, err
		}
	}
	secret, err := awaitToken(ctx, admin, account)
	if err != nil {
		return Result{}, err
	}
	if err := credential.install(ctx, node, secret); err != nil {
		return Result{}, err
	}
	return Result{Node: node, Credential: opts.Credential, ServiceAccount: systemNamespace + "/" + account, Priority: priority}, nil
}

func openAdmin(kubeconfig string) (*kube.Client, error) {
	// clientcmd reports a file that only root may read without wrapping the cause.
	file, err := os.Open(kubeconfig)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return kube.Open(kubeconfig)
}

func nodeName(name string) (string, error) {
	if name == "" {
		host, err := os.Hostname()
		if err != nil {
			return "", fmt.Errorf("read the hostname (%w): name the node with --node", err)
		}
		name = strings.ToLower(strings.TrimSpace(host))
	}
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return "", api.Errorf(api.ErrInvalid, "%.80q is not a node's name: give --node a name from `kubectl get nodes`", name)
	}
	return name, nil
}

// fileError gives a kind and a next step to the failure of a file that the caller named.
func fileError(err error, next string) error {
	if errors.Is(err, fs.ErrPermission) {
		return api.Errorf(api.ErrDenied, "%w: run it with sudo", err)
	}
	return api.Errorf(api.ErrInvalid, "%w: %s", err, next)
}
