package kube

import (
	"context"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const defaultContainerAnnotation = "kubectl.kubernetes.io/default-container"

// Pod describes a pod, or returns false when the API server says that there is none of that name.
func (c *Cluster) Pod(ctx context.Context, namespace, name string) (target.Pod, bool, error) {
	pod, err := c.PodObject(ctx, namespace, name)
	if pod == nil {
		return target.Pod{}, false, err
	}
	return Describe(pod, c.NodeName()), true, nil
}

// PodObject returns a pod's current object, or nil when the API server says that there is none of that name.
func (c *Cluster) PodObject(ctx context.Context, namespace, name string) (*corev1.Pod, error) {
	client, _, err := c.Connect(ctx)
	if err != nil {
		return nil, err
	}
	var pod corev1.Pod
	err = client.Get(ctx, Path("api", "v1", "namespaces", namespace, "pods", name), &pod)
	if IsPodNotFound(err, name) {
		return nil, nil
	}
	// Any JSON decodes as a pod without a UID, which would look like a new pod of the same name.
	if err != nil || pod.Name != name || pod.UID == "" {
		return nil, Unexpected(err)
	}
	c.signalAnswer()
	return &pod, nil
}

// Describe extracts what the daemon needs to know about a pod. node is the name of the daemon's node.
func Describe(pod *corev1.Pod, node string) target.Pod {
	described := target.Pod{
		UID:         string(pod.UID),
		ObjectUID:   string(pod.UID),
		Node:        pod.Spec.NodeName,
		Local:       pod.Spec.NodeName == node,
		Default:     pod.Annotations[defaultContainerAnnotation],
		Grace:       corev1.DefaultTerminationGracePeriodSeconds * time.Second,
		Terminating: pod.DeletionTimestamp != nil,
		Finished:    pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed,
	}
	// A tenant can write this annotation too, so code that looks up the UID must match the pod's name as well.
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
		exitedForGood(pod.Spec.InitContainers, pod.Status.InitContainerStatuses, true, pod.Spec.RestartPolicy),
		exitedForGood(pod.Spec.Containers, pod.Status.ContainerStatuses, false, pod.Spec.RestartPolicy))
	return described
}

// exitedForGood returns the containers that have exited and that the pod's restart policy will not restart.
// A container with its own restart policy, such as a sidecar, is assumed to run again.
func exitedForGood(containers []corev1.Container, statuses []corev1.ContainerStatus, init bool, policy corev1.RestartPolicy) (names []string) {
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

// PriorityOf returns the priority that a pod has, as far as a slave pod may have it too.
// The system's classes are left to the system: GKE refuses them in other namespaces.
func PriorityOf(pod *corev1.Pod) target.Priority {
	spec := pod.Spec
	if spec.PriorityClassName == PriorityClass || strings.HasPrefix(spec.PriorityClassName, SystemClassPrefix) {
		return target.Priority{}
	}
	priority := target.Priority{FromTarget: true, Class: spec.PriorityClassName, Preempts: spec.PreemptionPolicy == nil || *spec.PreemptionPolicy != corev1.PreemptNever}
	if spec.Priority != nil {
		priority.Value = *spec.Priority
	}
	return priority
}
