package kubectlgpu

import (
	"context"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podapi"
)

const (
	vendorPrefix = "nvidia.com/"
	wholeGPU     = vendorPrefix + "gpu"
	// modelLabel is set by NVIDIA's GPU feature discovery.
	modelLabel = vendorPrefix + "gpu.product"
)

// nodeUsage is one GPU resource of one node, as the scheduler counts it.
type nodeUsage struct {
	Name        string `json:"name"`
	Status      string `json:"status"`
	Resource    string `json:"resource"`
	Model       string `json:"model,omitempty"`
	Allocatable int64  `json:"allocatable"`
	Pods        int64  `json:"pods"`
	HotPlugged  int64  `json:"hotPlugged"`
	Reserved    int64  `json:"reserved"`
	Free        int64  `json:"free"`
	// Waiting is nil if the objects cannot be read.
	Waiting *int64 `json:"waiting,omitempty"`
	// OnDemand belongs to the node, and is set for its first resource.
	OnDemand units `json:"onDemand,omitzero"`
}

type units struct {
	Allocatable int64 `json:"allocatable"`
	Used        int64 `json:"used"`
}

// clusterUsage has each GPU node's resources by the node's name.
type clusterUsage map[string][]nodeUsage

// usage counts the GPUs of the nodes that match a label selector.
func (c *cluster) usage(ctx context.Context, labels string) (clusterUsage, error) {
	nodes := clusterUsage{}
	if err := each(ctx, c, collection{resource: "nodes"}, selector{labels: labels}, nodes.addNode); err != nil || len(nodes) == 0 {
		return nodes, err
	}
	running := selector{fields: "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"}
	return nodes, each(ctx, c, collection{resource: "pods"}, running, nodes.addPod)
}

func (u clusterUsage) addNode(node *corev1.Node) {
	status := "NotReady"
	if isReady(node) {
		status = "Ready"
	}
	if node.Spec.Unschedulable {
		status += ",SchedulingDisabled"
	}
	for i, resource := range gpuResources(node) {
		row := nodeUsage{Name: node.Name, Status: status, Resource: resource, Model: node.Labels[modelLabel], Allocatable: amount(node.Status.Allocatable, resource)}
		if i == 0 {
			row.OnDemand.Allocatable = amount(node.Status.Allocatable, podapi.Resource)
		}
		u[node.Name] = append(u[node.Name], row)
	}
}

func (u clusterUsage) addPod(pod *corev1.Pod) {
	rows := u[pod.Spec.NodeName]
	if len(rows) == 0 {
		return
	}
	requests := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
	rows[0].OnDemand.Used += amount(requests, podapi.Resource)
	for i := range rows {
		switch row, n := &rows[i], amount(requests, rows[i].Resource); {
		case pod.Namespace != kube.SlaveNamespace:
			row.Pods += n
		case pod.Annotations[kube.PlaceholderKey] != "":
			row.Reserved += n
		default:
			row.HotPlugged += n
		}
	}
}

func (c *cluster) countWaiting(ctx context.Context, u clusterUsage) error {
	type key struct{ node, resource string }
	waiting := map[key]int64{}
	err := each(ctx, c, collection{resource: gpuattachment.Resource}, selector{}, func(o *gpuattachment.GPUAttachment) {
		if o.Status.State == gpuattachment.StateWaiting {
			waiting[key{o.Spec.NodeName, o.Spec.Resource}]++
		}
	})
	if err != nil {
		return err
	}
	for node, rows := range u {
		for i := range rows {
			rows[i].Waiting = new(waiting[key{node, rows[i].Resource}])
		}
		*rows[0].Waiting += waiting[key{node, ""}] // a request need not name the resource of a node that has only one
	}
	return nil
}

func (u clusterUsage) sorted() []nodeUsage {
	all := []nodeUsage{}
	for _, name := range slices.Sorted(maps.Keys(u)) {
		for _, row := range u[name] {
			row.Free = max(0, row.Allocatable-row.Pods-row.HotPlugged-row.Reserved) // a GPU can become unhealthy while it is used
			all = append(all, row)
		}
	}
	return all
}

// gpuResources returns the sorted names of the GPU resources that a node has, healthy or not.
func gpuResources(node *corev1.Node) []string { return gpusIn(node.Status.Capacity) }

func gpusIn(resources corev1.ResourceList) (names []string) {
	for name, quantity := range resources {
		if strings.HasPrefix(string(name), vendorPrefix) && !quantity.IsZero() {
			names = append(names, string(name))
		}
	}
	slices.Sort(names)
	return names
}

func amount(resources corev1.ResourceList, name string) int64 {
	quantity := resources[corev1.ResourceName(name)]
	return quantity.Value()
}

func isReady(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}
