// Package kube talks to the Kubernetes API server. It is a thin JSON client, because the generated clientset
// would double the size of the binary.
package kube

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/gpuhotplug/gpuhotplug/api"
)

const (
	// readTimeout bounds one GET request, unless it is a watch.
	readTimeout = 5 * time.Second
	// writeTimeout bounds any other request. Writes pass through admission webhooks, each of which may take 10 s by
	// default before it is ignored, so we wait until the API server itself gives up after 34 s.
	// If the server is hung or unreachable, the connection's pings fail the request much sooner.
	writeTimeout = 35 * time.Second

	// agent is our name as a user agent, a field manager and a source of Events.
	agent = "gpuhotplug"
)

// Client calls one API server with one credential. Its errors carry an [api.Kind],
// and wrap the server's status for the predicates of k8s.io/apimachinery/pkg/api/errors.
type Client struct {
	http   *http.Client
	base   string
	config *rest.Config
	// context is the name of the kubeconfig's current context.
	context string
}

// Open returns a client for the current context of a kubeconfig file.
func Open(path string) (*Client, error) {
	raw, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: path}).Load()
	if err != nil {
		return nil, fmt.Errorf("read kubeconfig: %w", err)
	}
	config, err := clientcmd.NewDefaultClientConfig(*raw, nil).ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("read kubeconfig %s: %w", path, err)
	}
	client, err := newClient(config, raw.CurrentContext)
	if err != nil {
		return nil, fmt.Errorf("use kubeconfig %s: %w", path, err)
	}
	return client, nil
}

// ForConfig returns a client for settings that the caller has loaded. Its [Client.Node] is empty.
func ForConfig(config *rest.Config) (*Client, error) { return newClient(config, "") }

func newClient(config *rest.Config, contextName string) (*Client, error) {
	config.UserAgent = agent
	base, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, err
	}
	client, err := newHTTPClient(config)
	if err != nil {
		return nil, err
	}
	return &Client{http: client, base: strings.TrimSuffix(base.String(), "/"), config: config, context: contextName}, nil
}

// Config returns a copy of the client's settings.
func (c *Client) Config() *rest.Config { return rest.CopyConfig(c.config) }

// Node returns the name of the node that the credential is for. Setup names the current context after the node.
func (c *Client) Node() string { return c.context }

// Path joins segments into a URL path, and escapes them so that each stays one segment.
func Path(segments ...string) string {
	var path strings.Builder
	for _, s := range segments {
		if s == "." || s == ".." {
			s = strings.Repeat("%2E", len(s))
		} else {
			s = url.PathEscape(s)
		}
		path.WriteString("/" + s)
	}
	return path.String()
}

// Get decodes the object at path, which may end in a query.
func (c *Client) Get(ctx context.Context, path string, into any) error {
	return c.call(ctx, http.MethodGet, path, nil, into)
}

// Create posts object to the collection at path. into may be nil.
func (c *Client) Create(ctx context.Context, path string, object, into any) error {
	return c.call(ctx, http.MethodPost, path, object, into)
}

// Update replaces the object at path, unless its resource version has changed. into may be nil.
func (c *Client) Update(ctx context.Context, path string, object, into any) error {
	return c.call(ctx, http.MethodPut, path, object, into)
}

// Apply makes the object at path match object, by server-side apply. into may be nil.
func (c *Client) Apply(ctx context.Context, path string, object, into any) error {
	return c.call(ctx, http.MethodPatch, path+"?force=true&fieldManager="+agent, object, into)
}

// Patch changes the object at path by a JSON merge patch. into may be nil.
func (c *Client) Patch(ctx context.Context, path string, patch map[string]any, into any) error {
	return c.call(ctx, http.MethodPatch, path, mergePatch(patch), into)
}

type mergePatch map[string]any

// Delete deletes the object at path.
func (c *Client) Delete(ctx context.Context, path string, options metav1.DeleteOptions) error {
	return c.call(ctx, http.MethodDelete, path, options, nil)
}

func (c *Client) call(ctx context.Context, method, path string, object, into any) error {
	return withRetries(ctx, func() error { return c.callOnce(ctx, method, path, object, into) })
}

func (c *Client) callOnce(ctx context.Context, method, path string, object, into any) error {
	timeout := writeTimeout
	if method == http.MethodGet {
		timeout = readTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	body, err := c.send(ctx, method, path, object)
	if err != nil {
		return err
	}
	defer body.Close()
	if into == nil {
		_, err = io.Copy(io.Discard, body)
	} else if err = json.NewDecoder(body).Decode(into); err == nil {
		// The decoder stops before the end of the response. Closing it there would abort the request, which the API server logs as an error.
		_, _ = io.Copy(io.Discard, body)
	}
	if err != nil {
		return unreachable(err)
	}
	return nil
}

// send trusts a 403 only from a server that is ready. An API server that has just started forbids every request,
// even /readyz, until it has loaded the RBAC roles.
func (c *Client) send(ctx context.Context, method, path string, object any) (io.ReadCloser, error) {
	body, refused := c.sendOnce(ctx, method, path, object)
	if !apierrors.IsForbidden(refused) {
		return body, refused
	}
	ready, err := c.sendOnce(ctx, http.MethodGet, "/readyz", nil)
	if err != nil {
		return nil, api.Errorf(api.ErrUnavailable, "the API server is not ready, so retry; %s", refused.Error())
	}
	ready.Close()
	return c.sendOnce(ctx, method, path, object) // the server may have become ready after it refused
}

func (c *Client) sendOnce(ctx context.Context, method, path string, object any) (io.ReadCloser, error) {
	var payload bytes.Buffer
	if object != nil {
		if err := json.NewEncoder(&payload).Encode(object); err != nil {
			return nil, err
		}
	}
	req, err := http.NewRequestWithContext(ctx, method, c.base+path, &payload)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Accept", "application/json")
	req.Header.Set("Content-Type", "application/json")
	if _, merge := object.(mergePatch); merge {
		req.Header.Set("Content-Type", "application/merge-patch+json")
	} else if method == http.MethodPatch {
		req.Header.Set("Content-Type", "application/apply-patch+yaml")
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, unreachable(err)
	}
	if resp.StatusCode/100 != 2 {
		defer resp.Body.Close()
		return nil, responseError(resp)
	}
	return resp.Body, nil
}
