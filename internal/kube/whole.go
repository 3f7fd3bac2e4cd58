package kube

import (
	"context"

	corev1 "k8s.io/api/core/v1"
)

// WholePod returns a pod as the API server has it, or nil when that says that there is none of the name.
func (c *Cluster) WholePod(ctx context.Context, namespace, name string) (*corev1.Pod, error) {
	client, _, err := c.Connect(ctx)
	if err != nil {
		return nil, err
	}
	var pod corev1.Pod
	err = client.Get(ctx, Path("api", "v1", "namespaces", namespace, "pods", name), &pod)
	if Gone(err, name) {
		return nil, nil
	}
	// Any JSON decodes as a pod without a UID, which would read as "another pod has its name now".
	if err != nil || pod.Name != name || pod.UID == "" {
		return nil, Unexpected(err)
	}
	return &pod, nil
}
