package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// WarnNotRevoked says that a node's identity is still in the cluster.
const WarnNotRevoked = "not-revoked"

// Daemon is this machine's daemon.
type Daemon interface {
	Status(context.Context) (api.Status, error)
	Detach(context.Context, api.DetachRequest) (api.Result, error)
}

// Removal describes an uninstall.
type Removal struct {
	// Node is empty for the whole cluster.
	Node string `json:"node,omitempty"`
	// Attachments are those that were detached.
	Attachments []api.Attachment `json:"attachments"`
	// Removed names the objects and the file that were there, and are gone.
	Removed  []string      `json:"removed"`
	Warnings []api.Warning `json:"warnings,omitempty"`
}

// Uninstall takes a node's GPUs back, and removes its credential and, given an admin's kubeconfig, its identity.
// It can be repeated. It deletes no slave pod itself: only the daemon can first take the GPU from the container.
func Uninstall(ctx context.Context, opts Options, daemon Daemon, force bool) (Removal, error) {
	var admin *kube.Client
	if opts.Kubeconfig != "" {
		var err error
		if admin, err = openAdmin(ctx, opts.Kubeconfig); err != nil {
			return Removal{}, err
		}
	}
	status, daemonErr := daemon.Status(ctx)
	node, err := nodeName(cmp.Or(opts.Node, status.Node, opts.LocalNode))
	if err != nil {
		return Removal{}, err
	}
	own, err := ownCredential(opts, node)
	if err != nil {
		return Removal{}, err
	}
	if admin == nil && own == nil && opts.Node != "" && node != status.Node {
		return Removal{}, api.Errorf(api.ErrInvalid, "this machine has nothing of node %s: give --kubeconfig the file of a cluster admin", node)
	}

	r := Removal{Node: node, Attachments: []api.Attachment{}, Removed: []string{}}
	// A daemon without a working credential does not know its node.
	local := node == status.Node || status.Node == "" && (opts.Node == "" || own != nil)
	if local && status.Attachments > 0 {
		detached, err := daemon.Detach(ctx, api.DetachRequest{All: true, Force: force})
		if err != nil {
			return Removal{}, fmt.Errorf("nothing is uninstalled: %w", err)
		}
		r.Attachments, r.Warnings = detached.Attachments, detached.Warnings
	}
	empty := func() error {
		if local && daemonErr == nil {
			if status, err := daemon.Status(ctx); err != nil || status.Attachments > 0 {
				return cmp.Or(err, api.Errorf(api.ErrBusy, "GPUs are being attached meanwhile: stop what asks for them, then run this again"))
			}
		}
		return refuseSlavesOf(ctx, node, admin, own, daemonErr)
	}
	if own == nil {
		err = empty()
	} else if err = removeIf(opts.Credential, empty); err == nil {
		r.Removed = append(r.Removed, opts.Credential)
	}
	if err != nil {
		return Removal{}, err
	}
	if admin == nil {
		r.Warnings = append(r.Warnings, api.Warning{Code: WarnNotRevoked, Message: "the node's identity stays in the cluster: revoke it from anywhere with " +
			"`gpuhotplugctl setup --uninstall --node " + node + " --kubeconfig ADMIN_KUBECONFIG`"})
		return r, nil
	}
	return r, r.remove(ctx, admin, selfServiceGrant(node), tokenSecret(node), nodeAccount(node))
}

// ownCredential returns a client under this machine's credential, or nil if it has none for the node.
func ownCredential(opts Options, node string) (*kube.Client, error) {
	own, err := open(opts.Credential)
	switch {
	case errors.Is(err, os.ErrNotExist), opts.Node != "" && errors.Is(err, os.ErrPermission):
		return nil, nil
	case err != nil:
		return nil, fileError(err, "delete that file, then run this again")
	case sameFile(opts.Credential, opts.Kubeconfig):
		return nil, api.Errorf(api.ErrInvalid, "%s is the admin's kubeconfig: give --credential the daemon's", opts.Credential)
	case own.Node() == node:
		return own, nil
	case opts.Node == "":
		return nil, api.Errorf(api.ErrInvalid, "%s is for node %q, and this seems to be %s: say with --node which to uninstall", opts.Credential, own.Node(), node)
	default:
		return nil, nil
	}
}

// removeIf removes the credential if check passes before, and again while the file is aside and no slave pod can be made.
func removeIf(credential string, check func() error) error {
	if err := check(); err != nil {
		return err
	}
	aside := credential + ".uninstalling"
	if err := os.Rename(credential, aside); err != nil {
		return fileError(err, "remove the file by hand")
	}
	if err := check(); err != nil {
		return errors.Join(err, os.Rename(aside, credential))
	}
	return os.Remove(aside)
}

func refuseSlavesOf(ctx context.Context, node string, admin, own *kube.Client, daemonErr error) error {
	if admin == nil && own == nil {
		return nil
	}
	nodes, err := nodesWithSlaves(ctx, cmp.Or(admin, own))
	switch {
	case admin == nil && apierrors.IsUnauthorized(err):
		return nil // revoked already, so the file is of no use to anyone
	case err != nil || !slices.Contains(nodes, node):
		return adminError("list slave pods", err)
	case own != nil && daemonErr != nil:
		return fmt.Errorf("node %s has slave pods, and only its daemon can take their GPUs back: %w", node, daemonErr)
	default:
		return api.Errorf(api.ErrBusy, "node %s has slave pods: run `gpuhotplugctl setup --uninstall` there while its daemon runs, "+
			"or `kubectl delete node %s` if the machine is gone", node, node)
	}
}

// remove deletes objects, last first, and notes those that were there.
func (r *Removal) remove(ctx context.Context, admin *kube.Client, objects ...object) error {
	for _, o := range slices.Backward(objects) {
		found, err := remove(ctx, admin, o)
		if err != nil {
			return err
		}
		if found {
			r.Removed = append(r.Removed, title(o))
		}
	}
	return nil
}
