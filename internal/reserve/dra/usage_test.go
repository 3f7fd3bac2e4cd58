package dra

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

const claimPath = "namespaces/ml/resourceclaims/claim"

type result = resourcev1.DeviceRequestAllocationResult

func allocatedClaim(results ...result) (claim resourcev1.ResourceClaim) {
	claim.Name, claim.Status.Allocation = "claim", &resourcev1.AllocationResult{Devices: resourcev1.DeviceAllocationResult{Results: results}}
	return claim
}

func ordinary(device string) result { return result{Driver: kube.DRADriver, Device: device} }
func admin(device string) result {
	return result{Driver: kube.DRADriver, Device: device, AdminAccess: new(true)}
}

// listedPod is what the kubelet lists for a pod whose claim has this UID.
func listedPod(namespace, uid string, devices ...result) []*podresources.PodResources {
	claim := &podresources.DynamicResource{ClaimNamespace: namespace, ClaimName: "claim"}
	for _, d := range devices {
		claim.ClaimResources = append(claim.ClaimResources, &podresources.ClaimResource{
			DriverName: d.Driver, DeviceName: d.Device, CdiDevices: []*podresources.CDIDevice{{Name: uid + "-" + d.Device}},
		})
	}
	containers := []*podresources.ContainerResources{{Name: "c", DynamicResources: []*podresources.DynamicResource{claim}}}
	return []*podresources.PodResources{{Namespace: namespace, Name: "pod", Containers: containers}}
}

func TestWhichPreparedDevicesAreInUse(t *testing.T) {
	for name, tc := range map[string]struct {
		devices   []result
		claimGone bool
		want      []string
	}{
		"two GPUs":                {devices: []result{ordinary("gpu-0"), ordinary("gpu-1")}, want: []string{"GPU-0", "GPU-1"}},
		"admin access":            {devices: []result{admin("gpu-0"), ordinary("gpu-1")}, want: []string{"GPU-1"}},
		"one GPU in both ways":    {devices: []result{admin("gpu-0"), ordinary("gpu-0")}, want: []string{"GPU-0"}},
		"a claim that has gone":   {devices: []result{admin("gpu-0")}, claimGone: true, want: []string{"GPU-0"}},
		"another driver's device": {devices: []result{{Driver: "nic.example.com", Device: "gpu-0"}}},
		"a dynamic MIG device":    {devices: []result{ordinary("mig")}},
	} {
		node, server := newNode(t)
		server.publish(slice("p", 1, gpu("0"), gpu("1"), published("mig", "type", "mig")))
		if !tc.claimGone {
			server.put(claimPath, allocatedClaim(tc.devices...))
		}
		var want []Use
		for _, uuid := range tc.want {
			want = append(want, Use{UUID: uuid, Namespace: "ml", Pod: "pod", Container: "c", Unconfirmed: tc.claimGone})
		}
		if got, err := node.Uses(t.Context(), listedPod("ml", "uid", tc.devices...)); err != nil || !slices.Equal(got, want) {
			t.Errorf("%s: got %v, %v, want %v", name, got, err, want)
		}
	}
}

func TestAClaimIsReadOnceForAdminAccess(t *testing.T) {
	node, server := newNode(t)
	server.publish(slice("p", 1, gpu("0")))
	want := func(namespace, uid string, uses, reads int) {
		t.Helper()
		got, err := node.Uses(t.Context(), listedPod(namespace, uid, ordinary("gpu-0")))
		if read := server.readsOf("namespaces/" + namespace + "/resourceclaims/claim"); err != nil || len(got) != uses || read != reads {
			t.Errorf("got %v, %v after %d reads, want %d uses after %d", got, err, read, uses, reads)
		}
	}
	server.put(claimPath, allocatedClaim(admin("gpu-0")))
	want("ml", "first", 0, 1)
	want("ml", "first", 0, 1)
	server.put(claimPath, allocatedClaim(ordinary("gpu-0")))
	want("ml", "second claim of that name", 1, 2)
	want(kube.SlaveNamespace, "slave", 1, 0)

	server.put(claimPath, forbidden)
	if got, err := node.Uses(t.Context(), listedPod("ml", "third", ordinary("gpu-0"))); err != nil || len(got) != 1 || !got[0].Unconfirmed {
		t.Errorf("a claim that cannot be read: got %v, %v", got, err)
	}
	server.put(claimPath, allocatedClaim(admin("gpu-0")))
	want("ml", "third", 0, 5) // the client sends a forbidden request twice
}

func TestAContainerHasOnlyTheRequestsThatItNames(t *testing.T) {
	node, server := newNode(t)
	server.publish(slice("p", 1, gpu("0"), gpu("1"), gpu("2")))
	var devices []result
	var requests []resourcev1.DeviceRequest
	for i, request := range []string{"a", "b", "unnamed"} {
		devices = append(devices, result{Driver: kube.DRADriver, Device: fmt.Sprint("gpu-", i), Request: request})
		requests = append(requests, resourcev1.DeviceRequest{Name: request})
	}
	claim := allocatedClaim(devices...)
	claim.Spec.Devices.Requests = requests
	server.put(claimPath, claim)

	var pod corev1.Pod
	pod.Name, pod.UID, pod.Spec.ResourceClaims = "pod", "uid", []corev1.PodResourceClaim{{Name: "gpus", ResourceClaimName: &claim.Name}}
	listed := listedPod("ml", "uid", devices...)
	everyDevice := listed[0].Containers[0].DynamicResources
	listed[0].Containers = nil
	for _, name := range []string{"a", "b"} {
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: name, Resources: corev1.ResourceRequirements{Claims: []corev1.ResourceClaim{{Name: "gpus", Request: name}}}})
		listed[0].Containers = append(listed[0].Containers, &podresources.ContainerResources{Name: name, DynamicResources: everyDevice})
	}
	server.put("/api/v1/namespaces/ml/pods/pod", pod)

	uses, err := node.Uses(t.Context(), listed)
	var got []string
	for _, use := range uses {
		got = append(got, use.UUID+" "+use.Container)
	}
	if slices.Sort(got); err != nil || !slices.Equal(got, []string{"GPU-0 a", "GPU-1 b", "GPU-2 "}) || server.readsOf(claimPath) != 2 {
		t.Errorf("got %q, %v after %d reads of the claim", got, err, server.readsOf(claimPath))
	}
}

func TestADeviceWithoutAUUIDHidesNoOther(t *testing.T) {
	node, server := newNode(t)
	server.publish(slice("p", 1, gpu("1")))
	got, err := node.Uses(t.Context(), listedPod(kube.SlaveNamespace, "uid", ordinary("gpu-0"), ordinary("gpu-1"), ordinary("gpu-2")))
	testenv.WantError(t, err, api.ErrUnavailable, "no ResourceSlice says which GPU")
	if len(got) != 1 || got[0].UUID != "GPU-1" || server.readsOf("resourceslices") != 1 {
		t.Errorf("got %v after %d lists", got, server.readsOf("resourceslices"))
	}
}

func TestCountingAContainersClaimedGPUs(t *testing.T) {
	node, server := newNode(t)
	server.put(claimPath, allocatedClaim(
		result{Driver: kube.DRADriver, Request: "train"}, result{Driver: kube.DRADriver, Request: "train/large"},
		result{Driver: kube.DRADriver, Request: "training", AdminAccess: new(true)}, result{Driver: "nic.example.com", Request: "train"},
	))
	var pending resourcev1.ResourceClaim
	pending.Name = "pending"
	server.put("namespaces/ml/resourceclaims/pending", pending)
	var pod corev1.Pod
	pod.Namespace, pod.Spec.ResourceClaims = "ml", []corev1.PodResourceClaim{
		{Name: "direct", ResourceClaimName: new("claim")}, {Name: "pending", ResourceClaimName: new("pending")}, {Name: "gone", ResourceClaimName: new("gone")},
		{Name: "templated", ResourceClaimTemplateName: new("t")}, {Name: "unneeded", ResourceClaimTemplateName: new("t")},
	}
	pod.Status.ResourceClaimStatuses = []corev1.PodResourceClaimStatus{{Name: "templated", ResourceClaimName: new("claim")}, {Name: "unneeded"}}
	count := func(claims ...corev1.ResourceClaim) (int, error) {
		return node.CountClaimed(t.Context(), &pod, corev1.Container{Resources: corev1.ResourceRequirements{Claims: claims}})
	}
	for claim, want := range map[corev1.ResourceClaim]int{
		{Name: "direct"}: 3, {Name: "templated"}: 3, {Name: "direct", Request: "train"}: 2, {Name: "pending"}: 0, {Name: "gone"}: 0, {Name: "unneeded"}: 0,
	} {
		if got, err := count(claim); got != want || err != nil {
			t.Errorf("%+v: got %d, %v, want %d", claim, got, err, want)
		}
	}
	if got, err := count(); got != 0 || err != nil {
		t.Errorf("a container that names none of its pod's claims: got %d, %v", got, err)
	}
	server.put(claimPath, forbidden)
	_, err := count(corev1.ResourceClaim{Name: "direct"})
	testenv.WantError(t, err, api.ErrDenied, "get a ResourceClaim")
}
