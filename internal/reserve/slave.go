package reserve

import (
	"encoding/json"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Slave is what the daemon needs to know about a slave pod. It is comparable.
type Slave struct {
	Name string
	Node string
	// NodeUID is the UID of the Node object that owns the pod. It is empty if the pod has no such owner.
	NodeUID  string
	Target   target.Target
	Gang     string
	Resource string
	Terms    target.Terms
	// DeviceClass is that of the pod's claim. It is empty if the pod has its GPUs from the device plugin.
	DeviceClass string
	// Created is when the pod was created, or when it stopped being a placeholder.
	Created time.Time
	// Placeholder says that the pod has no target yet. See [Placeholders].
	Placeholder bool
	// GPUs, Grace, PriorityClass and Settings are what the pod was created with.
	GPUs                    int
	Grace                   time.Duration
	PriorityClass, Settings string
	// Admitted says that the kubelet has accepted the pod. The reservation holds from then on.
	Admitted bool
	// Unschedulable is the scheduler's reason for not placing the pod, if there is one.
	Unschedulable string
	// Nominated says that the pod waits for the pods that the scheduler has preempted for it.
	Nominated bool
	// Ended says why the pod no longer reserves anything: it has finished, was force-deleted, or failed a check in verify.go.
	Ended string
	// Evicted is when we saw the pod being deleted gracefully, and Deadline is when its reservation expires.
	Evicted, Deadline time.Time
}

// IsLive reports whether the pod has neither ended nor been evicted.
func (s Slave) IsLive() bool { return s.Name != "" && s.Ended == "" && s.Evicted.IsZero() }

// describe converts a pod to a Slave. known is the previous result for the same pod, if there is one.
func describe(pod *corev1.Pod, known Slave, now time.Time) Slave {
	annotations := pod.Annotations
	s := Slave{
		Name: pod.Name, Node: annotations[nodeKey], Gang: annotations[gangKey], Created: pod.CreationTimestamp.Time,
		Target:   target.Target{Namespace: annotations[namespaceKey], Pod: annotations[podKey], PodUID: annotations[podUIDKey], Container: annotations[containerKey]},
		Admitted: pod.Status.StartTime != nil,
		Ended:    known.Ended, Evicted: known.Evicted, Deadline: known.Deadline,
	}
	if json.Unmarshal([]byte(annotations[termsKey]), &s.Terms) != nil || s.Terms.TTL < 0 || s.Terms.Idle < 0 {
		s.Terms = target.Terms{}
	}
	if reserved, err := time.Parse(time.RFC3339, annotations[reservedKey]); err == nil {
		s.Created = reserved
	}
	s.Placeholder, s.Settings, s.PriorityClass = annotations[placeholderKey] != "", annotations[settingsKey], pod.Spec.PriorityClassName
	if class, set := annotations[classKey]; set {
		s.PriorityClass = class
	}
	if seconds := pod.Spec.TerminationGracePeriodSeconds; seconds != nil {
		s.Grace = time.Duration(*seconds) * time.Second
	}
	for _, owner := range pod.OwnerReferences {
		if owner.Kind == "Node" {
			s.NodeUID = string(owner.UID)
		}
	}
	for _, c := range pod.Spec.Containers {
		for name, quantity := range c.Resources.Limits {
			if strings.HasPrefix(string(name), vendorPrefix) {
				s.Resource, s.GPUs = string(name), int(quantity.Value())
			}
		}
	}
	if s.DeviceClass = annotations[deviceClassKey]; s.DeviceClass != "" {
		s.Resource = annotations[resourceKey]
		s.GPUs, _ = strconv.Atoi(annotations[countKey]) // without a count, the pod is never reused as a placeholder
	}
	s.Nominated = pod.Status.NominatedNodeName != "" && pod.Spec.NodeName == ""
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodScheduled && c.Reason == corev1.PodReasonUnschedulable && pod.Spec.NodeName == "" && !s.Nominated {
			s.Unschedulable = c.Message
		}
	}
	if finished(pod) {
		s.Ended = "it has ended"
		if pod.Status.Reason != "" {
			s.Ended = pod.Status.Reason + ": " + pod.Status.Message
		}
	}
	if pod.DeletionTimestamp == nil {
		return s
	}
	grace := pod.DeletionGracePeriodSeconds
	if grace == nil || *grace == 0 {
		s.Ended = "it was deleted"
		return s
	}
	if s.Evicted.IsZero() {
		s.Evicted = now
	}
	// The deletion timestamp comes from the API server's clock, which may be ahead of ours, so the earlier deadline counts.
	s.Deadline = s.Evicted.Add(time.Duration(*grace) * time.Second)
	if pod.DeletionTimestamp.Time.Before(s.Deadline) {
		s.Deadline = pod.DeletionTimestamp.Time
	}
	return s
}

// finished reports whether a pod is in a terminal phase, in which the scheduler no longer counts its requests.
func finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodFailed || pod.Status.Phase == corev1.PodSucceeded
}
