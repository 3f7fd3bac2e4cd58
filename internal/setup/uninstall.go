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
	// Node is empty if the whole cluster was uninstalled.
	Node string `json:"node,omitempty"`
	// Attachments are the attachments that were detached.
	Attachments []api.Attachment `json:"attachments"`
	// Removed names the objects and the credential file that were deleted.
	Removed  []string      `json:"removed"`
	Warnings []api.Warning `json:"warnings,omitempty"`
}

// Uninstall detaches a node's GPUs and removes its credential. If opts ask for it, it also removes the node's identity.
// It is idempotent. It never deletes a slave pod itself, because only the daemon can first revoke the container's access.
func Uninstall(ctx context.Context, opts Options, daemon Daemon, force bool) (Removal, error) {
	var admin *kube.Client
	if opts.revokes() {
		var err error
		if admin, err = openAdmin(ctx, opts); err != nil {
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
		return Removal{}, api.Errorf(api.ErrInvalid, "this machine has nothing of node %s: add --revoke to remove its identity from the cluster", node)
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
	checkUnused := func() error {
		if local && daemonErr == nil {
			if status, err := daemon.Status(ctx); err != nil || status.Attachments > 0 {
				return cmp.Or(err, api.Errorf(api.ErrBusy, "GPUs are being attached meanwhile: stop what asks for them, then run this again"))
			}
		}
		if err := checkNoSlavesOn(ctx, node, admin, own, daemonErr); err != nil || admin == nil && own == nil {
			return err
		}
		return removeAttachments(ctx, cmp.Or(admin, own), node)
	}
	if own == nil {
		err = checkUnused()
	} else if err = removeIf(opts.Credential, checkUnused); err == nil {
		r.Removed = append(r.Removed, opts.Credential)
	}
	if err != nil {
		return Removal{}, err
	}
	if admin == nil {
		r.Warnings = append(r.Warnings, api.Warning{Code: WarnNotRevoked, Message: "the node's identity stays in the cluster: revoke it from anywhere with " +
			"`gpuhotplugctl setup --uninstall --node " + node + " --revoke`"})
		return r, nil
	}
	removed, err := removeIdentity(ctx, admin, node)
	r.Removed = append(r.Removed, removed...)
	return r, err
}

// revokes reports whether an uninstall is to remove the node's identity. A kubeconfig that merely exists is not enough,
// because scripts rely on a plain uninstall to leave the cluster alone.
func (o Options) revokes() bool { return o.Revoke || o.Kubeconfig != "" || o.Context != "" }

// ownCredential returns a client that uses this machine's credential, or nil if this machine has no credential for the node.
func ownCredential(opts Options, node string) (*kube.Client, error) {
	own, err := open(opts.Credential)
	switch {
	case errors.Is(err, os.ErrNotExist), opts.Node != "" && errors.Is(err, os.ErrPermission):
		return nil, nil
	case err != nil:
		return nil, fileError(err, "delete that file, then run this again")
	case opts.revokes() && opts.isAdminFile(opts.Credential):
		return nil, api.Errorf(api.ErrInvalid, "%s is the admin's kubeconfig: give --credential the daemon's", opts.Credential)
	case own.Node() == node:
		return own, nil
	case opts.Node == "":
		return nil, api.Errorf(api.ErrInvalid, "%s is for node %q, and this seems to be %s: say with --node which to uninstall", opts.Credential, own.Node(), node)
	default:
		return nil, nil
	}
}

// removeIf removes the credential if check passes twice: first with the file in place, and then with the file
// renamed, when the daemon can no longer create a slave pod. If the second check fails, it restores the file.
func removeIf(credential string, check func() error) error {
	if err := check(); err != nil {
		return err
	}
	renamed := credential + ".uninstalling"
	if err := os.Rename(credential, renamed); err != nil {
		return fileError(err, "remove the file by hand")
	}
	if err := check(); err != nil {
		return errors.Join(err, os.Rename(renamed, credential))
	}
	return os.Remove(renamed)
}

// checkNoSlavesOn returns an error if the node has slave pods. It lists them as the admin, or else with the node's own credential.
func checkNoSlavesOn(ctx context.Context, node string, admin, own *kube.Client, daemonErr error) error {
	if admin == nil && own == nil {
		return nil
	}
	nodes, err := nodesWithSlaves(ctx, cmp.Or(admin, own))
	switch {
	case admin == nil && apierrors.IsUnauthorized(err):
		return nil // The credential is already revoked, so the file is useless.
	case err != nil || !slices.Contains(nodes, node):
		return adminError("list slave pods", err)
	case own != nil && daemonErr != nil:
		return fmt.Errorf("node %s has slave pods, and only its daemon can take their GPUs back: %w", node, daemonErr)
	default:
		return api.Errorf(api.ErrBusy, "node %s has slave pods: run `gpuhotplugctl setup --uninstall` there while its daemon runs, "+
			"or `kubectl delete node %s` if the machine is gone", node, node)
	}
}
