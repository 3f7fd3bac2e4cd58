package kube

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"os"
	"sync/atomic"

	"golang.org/x/sync/singleflight"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
)

// ErrNoNode is wrapped by an error when the API server itself says that this node has no Node object.
var ErrNoNode = errors.New("the cluster does not have that node")

// Cluster reaches the API server with the daemon's own credential.
// The kubeconfig file may appear after the daemon has started, and may be replaced at any time.
type Cluster struct {
	kubeconfig string
	bootID     string
	// current has passed the checks in [Cluster.Connect].
	current atomic.Pointer[credential]
	// unchecked is the kubeconfig whose check the API server was too busy to answer.
	unchecked atomic.Pointer[credential]
	// checks has the checks in progress, by the kubeconfig's content.
	checks singleflight.Group
	// answered is closed and replaced whenever the API server has answered a request of the Cluster's.
	answered atomic.Pointer[chan struct{}]
}

// credential is the content of a kubeconfig, and a client for it.
type credential struct {
	text   []byte
	client *Client
}

// NewCluster returns the cluster of a kubeconfig whose current context is named after this node.
func NewCluster(kubeconfig, bootID string) *Cluster {
	c := &Cluster{kubeconfig: kubeconfig, bootID: bootID}
	c.answered.Store(new(make(chan struct{})))
	return c
}

// Connect returns a client and the name of this node. It calls the API server only when the kubeconfig is new.
func (c *Cluster) Connect(ctx context.Context) (client *Client, node string, err error) {
	// We compare contents, because a tool that distributes files may keep both the inode and the modification time.
	text, err := os.ReadFile(c.kubeconfig)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, "", api.Errorf(api.ErrUnavailable, "the daemon has no credential at %s: %s", c.kubeconfig, advice.NewCredential())
	} else if err != nil {
		return nil, "", api.Errorf(api.ErrUnavailable, "read the daemon's credential: %w: %s", err, advice.NewCredential())
	}
	if known := c.current.Load(); known != nil && bytes.Equal(known.text, text) {
		return known.client, known.client.context, nil
	}
	// All of a daemon's watches start at once, and after an upgrade so do all daemons. Without a shared check, each watch
	// would cost the API server a TLS handshake and a request. Others may wait for the check, so it does not end with ctx.
	checked := c.checks.DoChan(string(text), func() (any, error) { return c.accept(context.WithoutCancel(ctx), text) })
	select {
	case <-ctx.Done():
		return nil, "", unreachable(ctx.Err())
	case result := <-checked:
		if result.Err != nil {
			return nil, "", result.Err
		}
		client = result.Val.(*Client)
		return client, client.context, nil
	}
}

// accept checks the kubeconfig, whose content is text, and makes it the current credential.
func (c *Cluster) accept(ctx context.Context, text []byte) (*Client, error) {
	known := c.current.Load()
	if known != nil && bytes.Equal(known.text, text) {
		return known.client, nil // another check has just ended
	}
	client, err := c.open(text)
	if err != nil {
		return nil, api.Errorf(api.ErrUnavailable, "%w: %s", err, advice.NewCredential())
	}
	if err = refuseAdmin(ctx, client); err == nil {
		err = c.checkNode(ctx, client)
	}
	if errors.Is(err, context.DeadlineExceeded) || apierrors.IsTooManyRequests(err) {
		// A new connection for each attempt would add TLS handshakes to the load of a server that is already too slow.
		c.unchecked.Store(&credential{text: text, client: client})
		return nil, err
	} else if err != nil {
		client.closeIdle()
		return nil, err
	}
	if !c.current.CompareAndSwap(known, &credential{text: text, client: client}) {
		client.closeIdle() // the file was replaced meanwhile, and the check of the other content was faster
		client, _, err = c.Connect(ctx)
		return client, err
	}
	c.signalAnswer()
	return client, nil
}

// open returns a client for the kubeconfig, whose content is text. It is that of the last check if the server was too busy for that.
func (c *Cluster) open(text []byte) (*Client, error) {
	if last := c.unchecked.Swap(nil); last != nil {
		if bytes.Equal(last.text, text) {
			return last.client, nil
		}
		last.client.closeIdle()
	}
	return Open(c.kubeconfig)
}

// Close ends the connections that no request is using. They would otherwise stay open for minutes.
func (c *Cluster) Close() error {
	for _, known := range []*credential{c.current.Load(), c.unchecked.Load()} {
		if known != nil {
			known.client.closeIdle()
		}
	}
	return nil
}

// nextAnswer returns a channel that is closed when the API server next accepts a credential or returns a Node or a pod.
func (c *Cluster) nextAnswer() <-chan struct{} { return *c.answered.Load() }

func (c *Cluster) signalAnswer() { close(*c.answered.Swap(new(make(chan struct{})))) }

// NodeName returns the name of this node, or "" until a credential has been accepted.
func (c *Cluster) NodeName() string {
	if known := c.current.Load(); known != nil {
		return known.client.context
	}
	return ""
}

// Node returns this node's current Node object.
func (c *Cluster) Node(ctx context.Context) (*corev1.Node, error) {
	client, _, err := c.Connect(ctx)
	if err != nil {
		return nil, err
	}
	node, err := getNode(ctx, client)
	if err == nil {
		c.signalAnswer()
	}
	return node, err
}

func getNode(ctx context.Context, client *Client) (*corev1.Node, error) {
	var node corev1.Node
	err := client.Get(ctx, Path("api", "v1", "nodes", client.context), &node)
	if IsNotFound(err, "nodes", client.context) {
		return nil, api.Errorf(api.ErrUnavailable, "the credential is for node %q, but %w: restart the kubelet if its Node object was deleted, or else %s", client.context, ErrNoNode, advice.NewCredential())
	}
	// Any JSON decodes as a Node without a UID, which would look like a Node that was replaced.
	if err != nil || node.Name != client.context || node.UID == "" {
		return nil, Unexpected(err)
	}
	return &node, nil
}

// checkNode refuses a credential that was copied from another node, with which we would delete that node's slave pods as orphans.
func (c *Cluster) checkNode(ctx context.Context, client *Client) error {
	node, err := getNode(ctx, client)
	if known := c.current.Load(); errors.Is(err, ErrNoNode) && known != nil && known.client.base == client.base && known.client.context == client.context {
		return nil // the previous credential showed that this machine is that node
	}
	if err == nil && node.Status.NodeInfo.BootID != c.bootID {
		return api.Errorf(api.ErrUnavailable, "node %q reports another boot ID than this machine has: wait for the kubelet to start, or, if this is another node, %s", node.Name, advice.NewCredential())
	}
	return err
}

func refuseAdmin(ctx context.Context, client *Client) error {
	// Setup's own accounts are not checked, because in a cluster without authorisation every account looks like an administrator.
	if client.FromSetup() {
		return nil
	}
	missing, err := client.Missing(ctx, []Permission{{Verb: "*", Group: "*", Resource: "*"}})
	if err == nil && len(missing) == 0 {
		return api.Errorf(api.ErrDenied, "the daemon's kubeconfig is a cluster administrator's, which the daemon refuses to use: %s", advice.NewCredential())
	}
	return WithSetupHint(err)
}

// WithSetupHint adds the next step to an error in which the API server refuses the daemon's credential.
func WithSetupHint(err error) error {
	if apierrors.IsUnauthorized(err) {
		return api.Errorf(api.ErrDenied, "%w: the daemon's credential has been revoked or has expired, so %s", err, advice.NewCredential())
	}
	if errors.Is(err, api.ErrDenied) {
		return api.Errorf(api.ErrDenied, "%w: if a permission or object is missing, %s", err, advice.Setup())
	}
	return err
}
