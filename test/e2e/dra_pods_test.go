package e2e

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

func withClaim(name string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		pod.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "gpus", ResourceClaimName: &name}}
		pod.Spec.Containers[0].Resources.Claims = []corev1.ResourceClaim{{Name: "gpus"}}
	}
}

// allocatedTo returns POD/CONTAINER for each ordinary owner of a GPU.
func (s *scene) allocatedTo() (owners []string) {
	s.Helper()
	result, err := s.Client().GPUs(s.Context())
	s.must(err)
	for _, gpu := range slices.DeleteFunc(result.GPUs, func(gpu api.GPUStatus) bool { return gpu.State != api.GPUAllocated }) {
		for _, h := range gpu.Holders {
			owners = append(owners, h.Pod+"/"+h.Container)
		}
	}
	return owners
}

// The pods are two that share a claim, an init container with a claim, and a monitor with admin access to every GPU.
func podsWithClaimsAreNeverBlamed(s *scene) {
	const claims, request = "namespaces/default/resourceclaims", `{"devices": {"requests": [{"name": "gpus", "exactly": {"deviceClassName": "gpu.nvidia.com"%s}}]}}`
	s.Exec("kubectl", "label", "namespace", "default", "resource.kubernetes.io/admin-access=true")
	s.createDRAObject(claims, "all", fmt.Sprintf(request, `, "allocationMode": "All", "adminAccess": true`))
	s.createDRAObject(claims, "shared", fmt.Sprintf(request, ""))
	monitor, first, second := s.pod("monitor", withClaim("all")), s.pod("first", withClaim("shared")), s.pod("second", withClaim("shared"))
	initialising := s.create("initialising", testnode.WithGPUs(1), func(pod *corev1.Pod) {
		pod.Spec.InitContainers, pod.Spec.Containers = pod.Spec.Containers, nil
		testnode.WithContainer("later")(pod)
	})
	s.awaitPodStatus(initialising.Namespace, initialising.Name, "runs its init container", func(status corev1.PodStatus) bool {
		return len(status.InitContainerStatuses) > 0 && status.InitContainerStatuses[0].State.Running != nil
	})
	if got := lines(s.Probe(monitor, "scan")); len(got) < s.GPUs {
		s.Fatalf("the monitor has only %q", got)
	}
	s.awaitSound()
	s.must(s.doctor(first.Target()).has("pod-gpus", api.CheckOK, "from the kubelet, and can open it"))

	s.must(equal("the owners", s.allocatedTo(), []string{first.Pod + "/main", second.Pod + "/main"}))

	// Only the scheduler knows of the init container's GPU.
	c := s.pod("target")
	s.wantError(s.Ctl("attach", c.Target(), count(free-1)), api.ErrInsufficient, "the scheduler has assigned the free GPUs to another pod")
	s.awaitOnly(c)
	s.wantOnly(c, s.attach(c, count(free-2))...)
	s.awaitSound()

	// A claim excuses only its own GPUs.
	resident := s.stage.resident.attachment.GPU
	s.prependRule(s.cgroupOf(first, "devices"), 195, int32(resident.Minor))
	s.awaitFinding("access", api.CheckWarn, first.Target(), resident.UUID)
	s.detach(c)
	s.DiscardPod(initialising.Namespace, initialising.Name)
}

// The kubelet lists all of a claim's GPUs for each container, but gives a container only those of the request that it names.
func containersDivideAClaimByRequest(s *scene) {
	const request = `{"name": %q, "exactly": {"deviceClassName": "gpu.nvidia.com"}}`
	s.createDRAObject("namespaces/default/resourceclaims", "divided", fmt.Sprintf(`{"devices": {"requests": [`+request+","+request+","+request+"]}}", "main", "side", "unnamed"))
	c := s.pod("divided", testnode.WithContainer("side"), withClaim("divided"), func(pod *corev1.Pod) {
		for i, container := range pod.Spec.Containers {
			pod.Spec.Containers[i].Resources.Claims = []corev1.ResourceClaim{{Name: "gpus", Request: container.Name}}
		}
	})
	s.container(c, "side")
	s.awaitSound()
	s.must(s.doctor(c.Target()).has("pod-gpus", api.CheckOK, "from the kubelet, and can open it"))

	s.must(equal("the owners", s.allocatedTo(), []string{c.Pod + "/", c.Pod + "/main", c.Pod + "/side"}))
}
