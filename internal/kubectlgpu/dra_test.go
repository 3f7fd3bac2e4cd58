package kubectlgpu

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// newSlice returns a slice of the node's pool. Each device is its name, followed by attributes and taint=EFFECT. The default type is gpu.
func newSlice(node string, generation int64, devices ...string) *resourcev1.ResourceSlice {
	spec := resourcev1.ResourceSliceSpec{Driver: kube.DRADriver, NodeName: &node, Pool: resourcev1.ResourcePool{Name: node, Generation: generation}}
	for _, text := range devices {
		name, rest, _ := strings.Cut(text, " ")
		d := resourcev1.Device{Name: name, Attributes: map[resourcev1.QualifiedName]resourcev1.DeviceAttribute{}}
		for entry := range strings.FieldsSeq("type=gpu productName=A100 " + rest) {
			if key, value, _ := strings.Cut(entry, "="); key == "taint" {
				d.Taints = append(d.Taints, resourcev1.DeviceTaint{Effect: resourcev1.DeviceTaintEffect(value)})
			} else {
				d.Attributes[resourcev1.QualifiedName(key)] = resourcev1.DeviceAttribute{StringValue: &value}
			}
		}
		spec.Devices = append(spec.Devices, d)
	}
	return &resourcev1.ResourceSlice{Spec: spec}
}

// newClaim returns an allocated claim that a pod owns.
func newClaim(namespace, pod, pool string, devices ...string) *resourcev1.ResourceClaim {
	var allocation resourcev1.AllocationResult
	for _, name := range devices {
		allocation.Devices.Results = append(allocation.Devices.Results,
			resourcev1.DeviceRequestAllocationResult{Request: "gpu/first", Driver: kube.DRADriver, Pool: pool, Device: name})
	}
	return &resourcev1.ResourceClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: pod + "-claim", OwnerReferences: []metav1.OwnerReference{{Name: pod, Controller: new(true)}}},
		Status:     resourcev1.ResourceClaimStatus{Allocation: &allocation},
	}
}

func (w *world) wantNodes(want ...nodeUsage) {
	w.Helper()
	var got struct{ Nodes []nodeUsage }
	testenv.Must(w.T, json.Unmarshal([]byte(w.want(0, "nodes -o json")), &got))
	if diff := cmp.Diff(want, got.Nodes); diff != "" {
		w.Error(diff)
	}
}

// wantWithout runs a command that must succeed, and checks that its output, on stdout or stderr, lacks a phrase.
func (w *world) wantWithout(line, phrase string) {
	w.Helper()
	var out strings.Builder
	if exit := Run(w.Context(), "kubectl-gpu", append(strings.Fields(line), "--kubeconfig", w.kubeconfig), &out, &out); exit != 0 || strings.Contains(out.String(), phrase) {
		w.Errorf("%s: got exit %d and %q, want no %q", line, exit, out.String(), phrase)
	}
}

func TestNodesCountsAMixedCluster(t *testing.T) {
	w := newWorld(t)
	changed := newNode("gpu-1", 8) // its device plugin has just been removed
	changed.Status.Allocatable = nil
	w.lists["nodes"] = []any{changed, newNode("gpu-2", 0), newNode("plugin", 2), newNode("cpu", 0)}
	w.lists[sliceResource] = []any{
		newSlice("gpu-1", 1, "old"),
		newSlice("gpu-1", 2, "own", "hot", "held", "watched", "noted taint=None"),
		newSlice("gpu-1", 2, "broken taint=NoSchedule", "used-and-broken taint=NoExecute", "passthrough type=vfio", "dynamic type=mig profile=1g.5gb"),
		newSlice("gpu-2", 1, "own", "mig type=mig uuid=MIG-a profile=1g.5gb+me"),
		newSlice("deleted", 1, "own"),
	}
	monitor, nic := newClaim("ops", "monitor", "gpu-1", "watched"), newClaim("ml", "nic", "gpu-2", "own")
	monitor.Status.Allocation.Devices.Results[0].AdminAccess, nic.Status.Allocation.Devices.Results[0].Driver = new(true), "nic.example.com"
	w.lists[claimResource] = []any{
		newClaim("ml", "notebook", "gpu-1", "own", "used-and-broken"), newClaim("ml", "sharer", "gpu-1", "own"), monitor, nic, &resourcev1.ResourceClaim{},
		newClaim(kube.SlaveNamespace, "slave", "gpu-1", "hot"), newClaim(kube.SlaveNamespace, "placeholder", "gpu-1", "held"),
		newClaim(kube.SlaveNamespace, "mig-slave", "gpu-2", "mig"),
	}
	placeholder := newPod("placeholder=true")
	placeholder.Namespace, placeholder.Name = kube.SlaveNamespace, "placeholder"
	w.pod.Spec.Containers[0].Resources.Requests = resources(wholeGPU, 2) // the scheduler has made its claim
	w.lists["pods"] = []any{w.pod, placeholder}

	w.wantNodes(
		nodeUsage{Name: "gpu-1", Status: "Ready", Resource: wholeGPU, DRA: true, Model: "A100", Allocatable: 5, Pods: 2, HotPlugged: 1, Reserved: 1, Free: 2},
		nodeUsage{Name: "gpu-2", Status: "Ready", Resource: wholeGPU, DRA: true, Model: "A100", Allocatable: 1, Free: 1},
		nodeUsage{Name: "gpu-2", Status: "Ready", Resource: "nvidia.com/mig-1g.5gb.me", DRA: true, Model: "A100", Allocatable: 1, HotPlugged: 1},
		nodeUsage{Name: "plugin", Status: "Ready", Resource: wholeGPU, Allocatable: 2, Free: 2},
	)
	w.want(0, "nodes", "FROM", "DRA", "device-plugin")
}

func TestNodesWarnsOnlyIfItMayMissDRANodes(t *testing.T) {
	w := newWorld(t)
	w.lists["nodes"], w.lists["pods"] = []any{newNode("gpu-1", 0), newNode("plugin", 2)}, nil
	w.wantWithout("nodes", "DRA")
	w.forbidden = []string{"GET resourceslices", "GET resourceclaims"}
	w.wantWithout("nodes", "DRA") // the cluster does not serve it

	w.lists[kube.DRAGroup] = nil
	w.want(0, "nodes", "plugin", "nodes that use DRA are not shown: you may not list resourceslices")
	w.forbidden, w.lists[sliceResource] = []string{"GET resourceclaims"}, nil
	w.wantWithout("nodes", "DRA") // no node uses it

	w.lists[sliceResource] = []any{newSlice("gpu-1", 1, "gpu-0")}
	w.want(0, "nodes", "nodes that use DRA are not shown: you may not list resourceclaims")
	w.wantNodes(nodeUsage{Name: "plugin", Status: "Ready", Resource: wholeGPU, Allocatable: 2, Free: 2})
	w.lists["nodes"] = []any{newNode("gpu-1", 0)}
	w.wantWithout("nodes", "No node has GPUs")
}

func TestANodeIsSaidToHaveNoGPUsOnlyIfItHasNoneFromDRA(t *testing.T) {
	const attach = "attach notebook --reply-timeout 300ms"
	w := newWorld(t)
	w.silent, w.named["nodes/gpu-1"] = true, newNode("gpu-1", 0)
	w.want(0, "explain notebook", "has no GPUs")

	w.lists[kube.DRAGroup], w.lists[sliceResource] = nil, []any{newSlice("gpu-1", 1, "gpu-0")}
	w.wantWithout("explain notebook", "has no")
	w.want(8, attach, "self-service is off")

	w.forbidden = []string{"GET resourceslices"}
	w.wantWithout("explain notebook", "has no")
	w.want(0, "explain notebook", "not checked: whether node gpu-1 has GPUs from DRA, because you may not list resourceslices")
}

func TestExplainReadsAPodsOwnClaims(t *testing.T) {
	w := newWorld(t)
	w.pod.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "a", ResourceClaimName: new("shared-claim")}, {Name: "b", ResourceClaimTemplateName: new("template")}}
	w.pod.Spec.Containers[0].Resources.Claims = []corev1.ResourceClaim{{Name: "a"}, {Name: "b"}}
	w.want(0, "explain notebook", "uses the claim a, which may be for GPUs", "uses the claim b")

	w.pod.Status.ResourceClaimStatuses = []corev1.PodResourceClaimStatus{{Name: "b", ResourceClaimName: new("notebook-claim")}}
	w.named[claimResource+"/shared-claim"] = newClaim("ml", "shared", "gpu-1", "gpu-0")
	w.named[claimResource+"/notebook-claim"] = newClaim("ml", "notebook", "gpu-1", "gpu-1", "gpu-2")
	w.want(0, "explain notebook", "ResourceClaim shared-claim, which gives it 1 GPU.", "ResourceClaim notebook-claim, which gives it 2 GPUs.")

	w.forbidden = []string{"GET resourceclaims"}
	w.want(0, "explain notebook", "may be for GPUs", "may not get resourceclaims")
}

func TestExplainDoesNotBlamePreemptionOnANodeWithDRA(t *testing.T) {
	w := newWorld(t, "gpus=1")
	w.lists[gpuattachment.Resource], w.lists["events"] = nil, []any{corev1.Event{Reason: "GPUReclaimed"}}
	w.named["nodes/gpu-1"] = newNode("gpu-1", 4)
	w.want(0, "explain notebook", "higher priority")
	w.named["nodes/gpu-1"], w.lists[sliceResource] = newNode("gpu-1", 0), []any{newSlice("gpu-1", 1, "gpu-0")}
	w.want(0, "explain notebook", "by a drain or another eviction")
}
