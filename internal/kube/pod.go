package kube

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const defaultContainerAnnotation = "kubectl.kubernetes.io/default-container"

// Pod returns a pod, or false when the API server says that there is none of that name.
func (c *Cluster) Pod(ctx context.Context, namespace, name string) (target.Pod, bool, error) {
	pod, err := c.WholePod(ctx, namespace, name)
	if pod == nil {
		return target.Pod{}, false, err
	}
	return Describe(pod, c.NodeName()), true, nil
}

// Describe reads a pod, for the daemon of a node.
func Describe(pod *corev1.Pod, node string) target.Pod {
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
	described.Done = slices.Concat(
		done(pod.Spec.InitContainers, pod.Status.InitContainerStatuses, true, pod.Spec.RestartPolicy),
		done(pod.Spec.Containers, pod.Status.ContainerStatuses, false, pod.Spec.RestartPolicy))
	return described
}

// done returns the containers that have exited and that the pod's restart policy leaves so.
// One with a policy of its own, such as a sidecar, is taken to run again.
func done(containers []corev1.Container, statuses []corev1.ContainerStatus, init bool, policy corev1.RestartPolicy) (names []string) {
	for _, status := range statuses {
		exit := status.State.Terminated
		if exit == nil || slices.ContainsFunc(containers, func(c corev1.Container) bool { return c.Name == status.Name && c.RestartPolicy != nil }) {
			continue
		}
		if policy == corev1.RestartPolicyNever || exit.ExitCode == 0 && (init || policy == corev1.RestartPolicyOnFailure) {
			names = append(names, status.Name)
		}
	}
	return names
}
