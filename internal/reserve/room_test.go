package reserve

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func amounts(cpu, memory, gpus string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceCPU: resource.MustParse(cpu), corev1.ResourceMemory: resource.MustParse(memory), Resource: resource.MustParse(gpus)}
}

// poolWith returns the pool of a node with 1 CPU, 1 GiB, 2 GPUs and 3 pod slots, which runs one pod for each list of requests.
// The node also has a finished pod that requests everything.
func poolWith(t *testing.T, requests ...corev1.ResourceList) *Pool {
	c := newCluster(t)
	c.node.Status.Allocatable = amounts("1", "1Gi", "2")
	c.node.Status.Allocatable[corev1.ResourcePods] = count(3)
	for i, list := range append(requests, amounts("1", "1Gi", "2")) {
		pod := corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Resources: corev1.ResourceRequirements{Requests: list}}}}}
		if pod.Name, pod.UID = fmt.Sprint("tenant-", i), "uid"; i == len(requests) {
			pod.Status.Phase = corev1.PodSucceeded
		}
		c.pods[pod.Name] = pod
	}
	c.admit = func(*corev1.Pod) error { t.Error("a pod was created"); return nil }
	return c.start()
}

func TestRoomIsWhatUnfinishedPodsLeave(t *testing.T) {
	left, err := poolWith(t, amounts("950m", "992Mi", "2")).Room(t.Context())
	if err != nil || left != "left for slave pods: 2 pod slots, 50m CPU, 32 MiB" {
		t.Errorf("got %q, %v", left, err)
	}
	for reason, requests := range map[string][]corev1.ResourceList{
		"Insufficient cpu: 50m needed, 49m left": {amounts("951m", "0", "0")},
		"Insufficient memory":                    {amounts("0", "993Mi", "0")},
		"Too many pods":                          {nil, nil, nil},
	} {
		_, err := poolWith(t, requests...).Room(t.Context())
		testenv.WantError(t, err, api.ErrInsufficient, reason)
	}
}

func TestCheckRoomCountsEverySlavePodAndItsGPUs(t *testing.T) {
	must(t, poolWith(t, amounts("900m", "960Mi", "0")).CheckRoom(t.Context(), spec, 2, 1))
	for _, test := range []struct {
		other          corev1.ResourceList
		pods, gpusEach int
		reason         string
	}{
		{amounts("901m", "961Mi", "0"), 2, 1, "(Insufficient cpu: 100m needed, 99m left; Insufficient memory: 64Mi needed, 63Mi left)"},
		{nil, 3, 1, "Too many pods: 3 needed, 2 left"},
		{amounts("0", "0", "1"), 1, 2, "(Insufficient nvidia.com/gpu: 2 needed, 1 left)"},
		// One of three allocated GPUs has become unhealthy.
		{amounts("0", "0", "3"), 1, 1, "(Insufficient nvidia.com/gpu: 1 needed, 0 left)"},
	} {
		err := poolWith(t, test.other).CheckRoom(t.Context(), spec, test.pods, test.gpusEach)
		if testenv.WantError(t, err, api.ErrInsufficient, test.reason); strings.Contains(err.Error(), "tenant") {
			t.Errorf("the error names another pod: %v", err)
		}
	}
}
