//go:build bench

package fleet

import (
	"context"
	"fmt"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

const (
	// teams is the number of namespaces that share the nodes. teamLabel selects them for self-service.
	teams     = 20
	teamLabel = "example.com/team"
	// teamQuota is never reached, but every attach is charged to it.
	teamQuota = 10_000
	// image is never pulled.
	image = "localhost/pause:1"
)

func teamName(number int) string { return fmt.Sprintf("team-%02d", number) }

func inNamespace(namespace string, segments ...string) string {
	return kube.Path("api", "v1", "namespaces", namespace) + kube.Path(segments...)
}

func (c *controlPlane) createTeams() {
	ctx := c.t.Context()
	for i := range teams {
		namespace := corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: teamName(i), Labels: map[string]string{teamLabel: teamName(i)}}}
		testenv.Must(c.t, c.admin.Create(ctx, "/api/v1/namespaces", namespace, nil))
		quota := corev1.ResourceQuota{
			ObjectMeta: metav1.ObjectMeta{Name: "gpus"}, Spec: corev1.ResourceQuotaSpec{Hard: corev1.ResourceList{gpuattachment.QuotaKey: count(teamQuota)}},
		}
		testenv.Must(c.t, c.admin.Create(ctx, inNamespace(teamName(i), "resourcequotas"), quota, nil))
	}
	for i := range teams {
		await(c.t, "the namespace can have pods", func() error { return c.admin.Get(ctx, inNamespace(teamName(i), "serviceaccounts", "default"), nil) })
	}
}

// notebook is the name of the node's pod that gets hot-plugged GPUs, and batchJob that of a pod with GPUs in its spec.
func (n *node) notebook() string { return "notebook-" + n.name }
func (n *node) batchJob() string { return "batch-" + n.name }

func (c *controlPlane) createPod(ctx context.Context, n *node, name string, gpus int) error {
	container := corev1.Container{Name: "main", Image: image}
	if gpus > 0 {
		container.Resources.Limits = corev1.ResourceList{reserve.Resource: count(gpus)}
	}
	pod := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PodSpec{NodeName: n.name, Containers: []corev1.Container{container}}}
	return c.admin.Create(ctx, inNamespace(n.team, "pods"), pod, nil)
}

// annotate asks for a total number of GPUs in a node's notebook, as its owner would.
func (c *controlPlane) annotate(ctx context.Context, n *node, gpus int) error {
	annotations := map[string]any{"gpuhotplug.io/gpus": strconv.Itoa(gpus)}
	return c.admin.Patch(ctx, inNamespace(n.team, "pods", n.notebook()), map[string]any{"metadata": map[string]any{"annotations": annotations}}, nil)
}

// scale annotates a node's notebook, and waits until it has that many GPUs.
func (c *controlPlane) scale(ctx context.Context, n *node, gpus int) error {
	if err := c.annotate(ctx, n, gpus); err != nil {
		return err
	}
	return n.awaitAttached(ctx, gpus)
}
