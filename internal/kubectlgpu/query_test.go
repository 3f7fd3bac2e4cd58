package kubectlgpu

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podapi"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func resources(name string, n int64) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceName(name): *resource.NewQuantity(n, resource.DecimalSI)}
}

func newNode(name string, gpus int64) *corev1.Node {
	node := &corev1.Node{Status: corev1.NodeStatus{
		Capacity: resources(wholeGPU, gpus), Allocatable: resources(wholeGPU, gpus),
		Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
	}}
	node.Name = name
	return node
}

func TestListEscapesTextAndMatchesAPodByItsUID(t *testing.T) {
	w := newWorld(t)
	w.want(6, "list", "does not have the CRD")
	waiting, earlier := object(api.SourceAnnotation, gpuattachment.StateWaiting), object(api.SourceSocket, api.StateRevoking)
	waiting.Status.Message, earlier.Spec.PodUID = "place 1\x1b[2J", "of an earlier pod"
	w.lists[gpuattachment.Resource] = []any{waiting, earlier}
	w.want(0, "list -A -o wide", "NAMESPACE", "RESOURCE", `place 1\x1b[2J`, "revoking")
	if got := w.want(0, "list pod/notebook -o yaml", "state: waiting"); strings.ContainsRune(got, '\x1b') || strings.Contains(got, "revoking") {
		t.Errorf("got %q", got)
	}
	w.forbidden = []string{"GET gpuattachments"}
	w.want(6, "list -A", "does not have the CRD")
	w.lists[gpuattachment.Version] = nil // as discovery answers
	w.want(7, "list -A", "list gpuattachments in the whole cluster")
}

func TestNodesCountsEveryPageOfALargeCluster(t *testing.T) {
	const nodes, last = 1200, "gpu-1199"
	w := newWorld(t)
	addPod := func(node, namespace string, requests corev1.ResourceList, annotations ...string) {
		pod := newPod(annotations...)
		pod.Spec.NodeName, pod.Namespace, pod.Spec.Containers[0].Resources.Requests = node, namespace, requests
		w.lists["pods"] = append(w.lists["pods"], pod)
	}
	w.lists["nodes"] = []any{newNode("cpu", 0)}
	for i := range nodes {
		node := newNode(fmt.Sprintf("gpu-%04d", i), 16)
		node.Status.Allocatable[podapi.Resource], node.Spec.Unschedulable = resource.MustParse("64"), node.Name == last
		w.lists["nodes"] = append(w.lists["nodes"], node)
		addPod(node.Name, "ml", resources(wholeGPU, 1))
	}
	addPod(last, kube.SlaveNamespace, resources(wholeGPU, 2))
	addPod(last, kube.SlaveNamespace, resources(wholeGPU, 3), "placeholder=true")
	addPod(last, "ml", resources(podapi.Resource, 5))
	addPod("cpu", "ml", nil)
	w.want(0, "nodes", "waiting requests are not shown", "RESERVED", "5/64")

	waiting := object(api.SourceAnnotation, gpuattachment.StateWaiting)
	waiting.Spec.NodeName = last
	w.lists[gpuattachment.Resource] = []any{waiting, object(api.SourceAnnotation, api.StateAttached)}
	var got struct{ Nodes []nodeUsage }
	testenv.Must(t, json.Unmarshal([]byte(w.want(0, "nodes -o json")), &got))
	if len(got.Nodes) != nodes {
		t.Fatalf("got %d nodes", len(got.Nodes))
	}
	if diff := cmp.Diff(nodeUsage{
		Name: last, Status: "Ready,SchedulingDisabled", Resource: wholeGPU,
		Allocatable: 16, Pods: 1, HotPlugged: 2, Reserved: 3, Free: 10, Waiting: new(int64(1)), OnDemand: units{64, 5},
	}, got.Nodes[nodes-1]); diff != "" {
		t.Error(diff)
	}
	w.forbidden = []string{"GET pods"}
	w.want(7, "nodes", "list pods in the whole cluster")
}

func TestKubectlCompletesPodsAndContainers(t *testing.T) {
	w := newWorld(t)
	w.lists["pods"] = []any{w.pod}
	for line, want := range map[string]string{"attach no": "notebook", "explain pod/n": "pod/notebook", "attach notebook -c m": "main", "list --context t": "test"} {
		var stdout, stderr strings.Builder
		Run(t.Context(), "/usr/bin/"+completionProgram, append([]string{"--kubeconfig", w.kubeconfig}, strings.Fields(line)...), &stdout, &stderr)
		if !strings.HasPrefix(stdout.String(), want+"\n:") {
			t.Errorf("%s: got %q, want %s", line, stdout.String(), want)
		}
	}
	w.want(0, "completion bash", "__start_kubectl-gpu")
	w.want(0, "--version", "kubectl-gpu ")
}
