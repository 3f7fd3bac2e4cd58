package kube

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const defaultContainerAnnotation = "kubectl.kubernetes.io/default-container"

// Pod returns a pod, or false when the API server says that there is none of that name.
func (c *Cluster) Pod(ctx context.Context, namespace, name string) (target.Pod, bool, error) {
	client, node, err := c.Connect(ctx)
	if err != nil {
		return target.Pod{}, false, err
	}
	var pod corev1.Pod
	err = client.Get(ctx, Path("api", "v1", "namespaces", namespace, "pods", name), &pod)
	if Gone(err, name) {
		return target.Pod{}, false, nil
	}
	// Any JSON decodes as a pod without a UID, which would read as "another pod has its name now".
	if err != nil || pod.Name != name || pod.UID == "" {
		return target.Pod{}, false, Unexpected(err)
	}
	return describe(&pod, node), true, nil
}

func describe(pod *corev1.Pod, node string) target.Pod {
	described := target.Pod{
		UID:         string(pod.UID),
		Node:        pod.Spec.NodeName,
		Local:       pod.Spec.NodeName == node,
		Default:     pod.Annotations[defaultContainerAnnotation],
		Grace:       corev1.DefaultTerminationGracePeriodSeconds * time.Second,
		Terminating: pod.DeletionTimestamp != nil,
		Finished:    pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed,
	}
	// A tenant can write this annotation too, so whoever looks the UID up must match the pod's name as well.
	if uid := pod.Annotations[corev1.MirrorPodAnnotationKey]; uid != "" {
		described.UID = uid
	}
	if seconds := pod.Spec.TerminationGracePeriodSeconds; seconds != nil {
		const year = 365 * 24 * 60 * 60 // keeps the Duration from overflowing
		described.Grace = time.Duration(min(max(*seconds, 0), year)) * time.Second
	}
	for _, c := range pod.Spec.Containers {
		described.Containers = append(described.Containers, c.Name)
	}
	for _, c := range pod.Spec.InitContainers {
		described.Init = append(described.Init, c.Name)
	}
	return described
}
