package e2e

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// This file restarts the device plugin with other settings. No pod may have a GPU during a restart.

func (s *scene) wholeGPUs() map[string]int64 {
	return map[string]int64{"nvidia.com/gpu": int64(s.GPUs)}
}

// restartPluginAndAwait restarts the device plugin, and waits until each NVIDIA resource has exactly the wanted number
// of allocatable devices.
func (s *scene) restartPluginAndAwait(want map[string]int64) {
	s.Helper()
	s.Sh(`systemctl daemon-reload; systemctl restart "$1"`, s.AllocatorUnit())
	if s.UsesDRA() {
		s.Await("the driver publishes the devices", func() error { return s.nodeOffers(want) })
		return
	}
	// The Node may still show the previous plugin's devices, and the scheduler and the kubelet each read the Node from
	// a cache. Only a pod that gets all devices proves that both are up to date.
	var canary *corev1.Pod
	s.Await("a pod gets all of the plugin's devices", func() error {
		if err := s.nodeOffers(want); err != nil {
			return err
		}
		if canary == nil {
			canary = s.create("canary", withLimits(want))
		}
		pod, err := s.Pod(canary.Namespace, canary.Name)
		switch {
		case err != nil:
			return err
		case pod.Status.Phase == corev1.PodFailed:
			canary = nil
			return errors.New(pod.Status.Message)
		case pod.Status.StartTime == nil:
			return fmt.Errorf("the pod is not admitted: %+v", pod.Status.Conditions)
		}
		return s.nodeOffers(want)
	})
	s.ForceDeletePod(canary.Namespace, canary.Name)
	s.Await("the kubelet has freed the devices", func() error {
		allocations, err := s.Allocations()
		return errors.Join(err, equal("devices in use", slices.Collect(maps.Keys(allocations)), nil))
	})
}

func withLimits(counts map[string]int64) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		limits := corev1.ResourceList{}
		for name, count := range counts {
			limits[corev1.ResourceName(name)] = *resource.NewQuantity(count, resource.DecimalSI)
		}
		pod.Spec.Containers[0].Resources.Limits = limits
	}
}

func (s *scene) nodeOffers(want map[string]int64) error {
	got, err := s.Allocatable()
	if err != nil {
		return err
	}
	if !maps.Equal(got, want) {
		return fmt.Errorf("the node has the allocatable devices %v, want %v", got, want)
	}
	return nil
}
