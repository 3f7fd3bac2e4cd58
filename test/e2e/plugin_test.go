package e2e

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// This file restarts the device plugin with other settings. No pod may have a GPU then.

func (s *scene) wholeGPUs() map[string]int64 {
	return map[string]int64{"nvidia.com/gpu": int64(s.GPUs)}
}

// restartPluginAndAwait waits until exactly so many devices can be had under each of NVIDIA's names.
func (s *scene) restartPluginAndAwait(want map[string]int64) {
	s.Helper()
	s.Sh(`systemctl daemon-reload; systemctl restart nvidia-device-plugin`)
	// The Node may still show the last plugin's devices, and the scheduler and the kubelet each read it from a cache.
	// Only a pod that gets them all proves that everyone knows.
	var trial *corev1.Pod
	s.Await("a pod gets all of the plugin's devices", func() error {
		if err := s.nodeOffers(want); err != nil {
			return err
		}
		if trial == nil {
			trial = s.create("trial", withLimits(want))
		}
		pod, err := s.Pod(trial.Namespace, trial.Name)
		switch {
		case err != nil:
			return err
		case pod.Status.Phase == corev1.PodFailed:
			trial = nil
			return errors.New(pod.Status.Message)
		case pod.Status.StartTime == nil:
			return fmt.Errorf("it is not admitted: %+v", pod.Status.Conditions)
		}
		return s.nodeOffers(want)
	})
	s.ForceDeletePod(trial.Namespace, trial.Name)
	s.Await("the kubelet has the devices back", func() error {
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
	var node corev1.Node
	if err := s.API(http.MethodGet, "/api/v1/nodes/"+s.Node.Name, nil, &node); err != nil {
		return err
	}
	got := map[string]int64{}
	for name, quantity := range node.Status.Allocatable {
		if strings.HasPrefix(string(name), "nvidia.com/") && !quantity.IsZero() {
			got[string(name)] = quantity.Value()
		}
	}
	if !maps.Equal(got, want) {
		return fmt.Errorf("the node offers %v, want %v", got, want)
	}
	return nil
}
