//go:build bench

package fleet

import (
	"context"
	"errors"
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/setup"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// installCRD applies setup's CustomResourceDefinition. A controller manager that starts afterwards counts the objects at once,
// where a running one would take minutes.
func (c *controlPlane) installCRD() {
	shared, err := setup.Print(setup.Options{})
	testenv.Must(c.t, err)
	for _, item := range shared.Items {
		if object := (&unstructured.Unstructured{Object: item}); object.GetName() == gpuattachment.CRD {
			testenv.Must(c.t, c.admin.Apply(c.t.Context(), pathOf(object), item, nil))
		}
	}
	await(c.t, "GPUAttachments are served", func() error { return c.admin.Get(c.t.Context(), gpuattachment.Path(""), nil) })
}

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

// applyAdded applies the objects that `setup --print` adds to the shared ones for these options, and returns their paths by kind.
func (c *controlPlane) applyAdded(ctx context.Context, options setup.Options) (map[string]string, error) {
	shared, sharedErr := setup.Print(setup.Options{})
	all, err := setup.Print(options)
	if err := errors.Join(sharedErr, err); err != nil {
		return nil, err
	}
	paths := map[string]string{}
	for _, item := range all.Items {
		if slices.ContainsFunc(shared.Items, func(other map[string]any) bool { return reflect.DeepEqual(item, other) }) {
			continue
		}
		object := &unstructured.Unstructured{Object: item}
		paths[object.GetKind()] = pathOf(object)
		if err := c.admin.Apply(ctx, pathOf(object), item, nil); err != nil {
			return nil, err
		}
	}
	return paths, nil
}

// createIdentity gives a node its account, token and self-service binding. A whole setup for each node would spend most of the run on checks.
func (c *controlPlane) createIdentity(ctx context.Context, n *node) (err error) {
	n.identity, err = c.applyAdded(ctx, setup.Options{Node: n.name, SelfService: true})
	return err
}

// shareBinding replaces the nodes' own self-service bindings with the one that grants it to all of them.
func (f *fleet) shareBinding() {
	_, err := f.applyAdded(f.t.Context(), setup.Options{SelfService: true})
	testenv.Must(f.t, err)
	forEach(f.t, f.nodes, workers, func(ctx context.Context, n *node) error {
		return f.admin.Delete(ctx, n.identity["ClusterRoleBinding"], metav1.DeleteOptions{})
	})
}

// writeCredential waits for the token of a node's identity, and writes the daemon's kubeconfig.
func (c *controlPlane) writeCredential(ctx context.Context, n *node) error {
	return poll(ctx, pause, func() error {
		var secret corev1.Secret
		if err := c.admin.Get(ctx, n.identity["Secret"], &secret); err != nil {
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
