package kubectlgpu

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/version"
)

// pageSize is kubectl's.
const pageSize = 500

var errNoCRD = api.Errorf(api.ErrUnsupported, "the cluster does not have the CRD %s: ask an administrator to run `gpuhotplugctl setup` again, "+
	"or to upgrade the Helm chart", gpuattachment.CRD)

// cluster is a client of the API server.
type cluster struct {
	client *rest.RESTClient
	// namespace comes from -n or from the kubeconfig.
	namespace string
}

func (a *app) connect() (*cluster, error) {
	config, err := a.kubeFlags.ToRESTConfig()
	if err != nil {
		return nil, api.Errorf(api.ErrInvalid, "read the kubeconfig: %w", err)
	}
	namespace, _, err := a.kubeFlags.ToRawKubeConfigLoader().Namespace()
	if err != nil {
		return nil, api.Errorf(api.ErrInvalid, "read the kubeconfig: %w", err)
	}
	if len(validation.IsDNS1123Label(namespace)) > 0 {
		return nil, fmt.Errorf("%q is not the name of a namespace", namespace)
	}
	config = dynamic.ConfigFor(config)
	config.ContentType, config.AcceptContentTypes, config.UserAgent = "application/json", "application/json", "kubectl-gpu/"+version.String()
	config.QPS = -1 // requests are made one after another, and the default of 5 a second would only slow down long lists
	client, err := rest.UnversionedRESTClientFor(config)
	if err != nil {
		return nil, api.Errorf(api.ErrInvalid, "use the kubeconfig: %w", err)
	}
	return &cluster{client, namespace}, nil
}

// collection is a resource in one namespace, or in the whole cluster.
type collection struct{ resource, namespace string }

func (c collection) on(request *rest.Request) *rest.Request {
	prefix := "api/v1"
	switch c.resource {
	case gpuattachment.Resource:
		return request.AbsPath(gpuattachment.Path(c.namespace))
	case claimResource, sliceResource:
		prefix = "apis/" + resourcev1.SchemeGroupVersion.String()
	}
	if c.namespace == "" {
		return request.AbsPath(prefix, c.resource)
	}
	return request.AbsPath(prefix, "namespaces", c.namespace, c.resource)
}

// failure gives an error of the API server its kind, and names the permission if that is what is missing.
func (c collection) failure(verb string, err error) error {
	what := verb + " " + c.resource + " in the whole cluster"
	if c.namespace != "" {
		what = verb + " " + c.resource + " in namespace " + c.namespace
	}
	switch {
	case err == nil:
		return nil
	case apierrors.IsNotFound(err) && c.resource == gpuattachment.Resource:
		return errNoCRD
	case apierrors.IsNotFound(err):
		return api.Errorf(api.ErrNotFound, "%s: %w", what, err)
	case apierrors.IsUnauthorized(err):
		return api.Errorf(api.ErrDenied, "the API server does not accept your credentials (%w): log in again", err)
	case apierrors.IsForbidden(err):
		return api.Errorf(api.ErrDenied, "you may not %s: ask an administrator for that permission (%w)", what, err)
	case apierrors.IsInvalid(err), apierrors.IsBadRequest(err): // admission policies and webhooks refuse in this way
		return api.Errorf(api.ErrDenied, "the API server refuses to %s: %w", what, err)
	}
	return api.Errorf(api.ErrUnavailable, "cannot %s (%w): check the connection with `kubectl version`, then retry", what, err)
}

func decode(result rest.Result, into any) error {
	if err := result.Error(); err != nil {
		return err
	}
	body, _ := result.Raw() // its error is the one above
	return json.Unmarshal(body, into)
}

// selector narrows a list.
type selector struct{ labels, fields string }

func (s selector) on(request *rest.Request) *rest.Request {
	if s.labels != "" {
		request.Param("labelSelector", s.labels)
	}
	if s.fields != "" {
		request.Param("fieldSelector", s.fields)
	}
	return request
}

// each visits the objects of a collection. It holds only one page in memory.
func each[T any](ctx context.Context, c *cluster, from collection, only selector, visit func(*T)) error {
	for next := ""; ; {
		request := only.on(from.on(c.client.Get())).Param("limit", strconv.Itoa(pageSize))
		if next != "" {
			request.Param("continue", next)
		}
		var page struct {
			Metadata metav1.ListMeta `json:"metadata"`
			Items    []T             `json:"items"`
		}
		if err := decode(request.Do(ctx), &page); apierrors.IsForbidden(err) && from.resource == gpuattachment.Resource && c.lacksAPI(ctx, gpuattachment.Group, gpuattachment.Version) {
			return errNoCRD
		} else if err != nil {
			return from.failure("list", err)
		}
		for i := range page.Items {
			visit(&page.Items[i])
		}
		if next = page.Metadata.Continue; next == "" {
			return nil
		}
	}
}

// lacksAPI asks discovery, which every user may read. A request for a resource that does not exist is forbidden before it is not found.
func (c *cluster) lacksAPI(ctx context.Context, group, version string) bool {
	return apierrors.IsNotFound(c.client.Get().AbsPath("apis", group, version).Do(ctx).Error())
}

func list[T any](ctx context.Context, c *cluster, from collection, only selector) (items []T, err error) {
	err = each(ctx, c, from, only, func(item *T) { items = append(items, *item) })
	return items, err
}

func (c *cluster) pod(ctx context.Context, name podName) (*corev1.Pod, error) {
	pods := collection{"pods", cmp.Or(name.namespace, c.namespace)}
	var pod corev1.Pod
	err := pods.failure("get", decode(pods.on(c.client.Get()).Suffix(name.name).Do(ctx), &pod))
	if errors.Is(err, api.ErrNotFound) {
		err = api.Errorf(api.ErrNotFound, "namespace %s has no pod %s: check the name with `kubectl get pods`, or give the namespace with -n", pods.namespace, name.name)
	}
	return &pod, err
}

// nodeOf returns the node of a pod that is scheduled.
func (c *cluster) nodeOf(ctx context.Context, pod *corev1.Pod) (*corev1.Node, error) {
	nodes := collection{resource: "nodes"}
	var node corev1.Node
	if err := decode(nodes.on(c.client.Get()).Suffix(pod.Spec.NodeName).Do(ctx), &node); err != nil {
		return nil, nodes.failure("get", err)
	}
	return &node, nil
}
