//go:build bench

package fleet

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/setup"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// setUpCluster runs setup, which installs the shared objects and waits until the policies are in force.
func (c *controlPlane) setUpCluster(node string) {
	result, err := setup.Run(c.t.Context(), setup.Options{
		Kubeconfig: c.adminKubeconfig(), Node: node, BeforeJoin: true, SelfService: true, Credential: setup.Stdout, Server: c.admin.Config().Host,
	})
	testenv.Must(c.t, err)
	for _, warning := range result.Warnings {
		if warning.Code != setup.WarnAddress { // that of the loopback address
			c.t.Fatalf("setup warns: %s", warning.Message)
		}
	}
}

// createIdentity applies the objects that `setup --print --self-service --node` adds to the shared ones, and writes the
// node's credential. A whole setup for each node would spend most of the run on checks.
func (c *controlPlane) createIdentity(ctx context.Context, n *node) error {
	shared, sharedErr := setup.Print(setup.Options{})
	all, err := setup.Print(setup.Options{Node: n.name, SelfService: true})
	if err := errors.Join(sharedErr, err); err != nil {
		return err
	}
	var secretPath string
	for _, item := range all.Items {
		if slices.ContainsFunc(shared.Items, func(other map[string]any) bool { return reflect.DeepEqual(item, other) }) {
			continue
		}
		object := &unstructured.Unstructured{Object: item}
		if err := c.admin.Apply(ctx, pathOf(object), item, nil); err != nil {
			return err
		}
		if object.GetKind() == "Secret" {
			secretPath = pathOf(object)
		}
	}
	return poll(ctx, 50*time.Millisecond, func() error {
		var secret corev1.Secret
		if err := c.admin.Get(ctx, secretPath, &secret); err != nil {
			return err
		}
		token := string(secret.Data[corev1.ServiceAccountTokenKey])
		if token == "" {
			return errors.New("its Secret has no token")
		}
		return writeKubeconfig(n.kubeconfig(), n.name, c.admin.Config().Host, secret.Data[corev1.ServiceAccountRootCAKey], token)
	})
}

func pathOf(object *unstructured.Unstructured) string {
	resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
	segments := []string{"api", resource.Version}
	if resource.Group != "" {
		segments = []string{"apis", resource.Group, resource.Version}
	}
	if object.GetNamespace() != "" {
		segments = append(segments, "namespaces", object.GetNamespace())
	}
	return kube.Path(append(segments, resource.Resource, object.GetName())...)
}
