package kubectlgpu

import (
	"cmp"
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
	// presentLabel is set by NVIDIA's GPU Operator, even while no driver works.
	presentLabel = vendorPrefix + "gpu.present"
)

// nodeUsage is one GPU resource of one node, as the scheduler counts it.
type nodeUsage struct {
	Name     string `json:"name"`
	Status   string `json:"status"`
	Resource string `json:"resource"`
	// DRA says that NVIDIA's DRA driver has these GPUs, and not the device plugin.
	DRA         bool   `json:"dra,omitempty"`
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

// draState is what the cluster's ResourceSlices and ResourceClaims say. Its zero value has no devices.
type draState struct {
	devices map[string][]device
	owners  map[deviceID]podName
}

func (c *cluster) draState(ctx context.Context) (draState, error) {
	devices, err := c.devices(ctx, "")
	if err != nil || len(devices) == 0 {
		return draState{}, err
	}
	owners, err := c.owners(ctx)
	if err != nil {
		return draState{}, err
	}
	return draState{devices, owners}, nil
}

// usage counts the GPUs of the nodes that match a label selector.
func (c *cluster) usage(ctx context.Context, labels string, dra draState) (clusterUsage, error) {
	nodes := clusterUsage{}
	err := each(ctx, c, collection{resource: "nodes"}, selector{labels: labels}, func(node *corev1.Node) { nodes.addNode(node, dra.devices[node.Name]) })
	if err != nil || len(nodes) == 0 {
		return nodes, err
	}
	placeholders := map[string]bool{}
	running := selector{fields: "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"}
	err = each(ctx, c, collection{resource: "pods"}, running, func(pod *corev1.Pod) {
		placeholder := pod.Namespace == kube.SlaveNamespace && pod.Annotations[kube.PlaceholderKey] != ""
		if placeholder {
			placeholders[pod.Name] = true
		}
		nodes.addPod(pod, placeholder)
	})
	nodes.addDevices(dra, placeholders)
	return nodes, err
}

func (u clusterUsage) addNode(node *corev1.Node, devices []device) {
	status := "NotReady"
	if isReady(node) {
		status = "Ready"
	}
	if node.Spec.Unschedulable {
		status += ",SchedulingDisabled"
	}
	var rows []nodeUsage
	resources := gpuResources(node)
	if len(devices) > 0 {
		resources = gpusIn(node.Status.Allocatable) // the kubelet keeps the capacity of a device plugin that was removed for 5 minutes
	}
	for _, resource := range resources {
		allocatable := amount(node.Status.Allocatable, resource)
		rows = append(rows, nodeUsage{Name: node.Name, Status: status, Resource: resource, Model: node.Labels[modelLabel], Allocatable: allocatable, Free: allocatable})
	}
	models := map[string]string{}
	for _, d := range devices {
		models[d.resource] = cmp.Or(node.Labels[modelLabel], d.model)
	}
	for _, resource := range slices.Sorted(maps.Keys(models)) {
		rows = append(rows, nodeUsage{Name: node.Name, Status: status, Resource: resource, DRA: true, Model: models[resource]})
	}
	if len(rows) > 0 {
		rows[0].OnDemand.Allocatable = amount(node.Status.Allocatable, podapi.Resource)
		u[node.Name] = rows
	}
}

func (u clusterUsage) addPod(pod *corev1.Pod, placeholder bool) {
	rows := u[pod.Spec.NodeName]
	if len(rows) == 0 {
		return
	}
	requests := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
	rows[0].OnDemand.Used += amount(requests, podapi.Resource)
	for i := range rows {
		// If DRA serves a pod's request for an extended resource, the scheduler makes a claim for it, which is counted instead.
		if row, n := &rows[i], amount(requests, rows[i].Resource); !row.DRA {
			row.addUsed(n, pod.Namespace, placeholder)
			row.Free = max(0, row.Free-n) // a GPU can become unhealthy while it is used
		}
	}
}

// addDevices counts each device once, however many pods or claims share it.
func (u clusterUsage) addDevices(dra draState, placeholders map[string]bool) {
	for node, rows := range u {
		for _, d := range dra.devices[node] {
			row := &rows[slices.IndexFunc(rows, func(row nodeUsage) bool { return row.DRA && row.Resource == d.resource })]
			if !d.tainted {
				row.Allocatable++
			}
			if owner, allocated := dra.owners[d.id]; allocated {
				row.addUsed(1, owner.namespace, placeholders[owner.name])
			} else if !d.tainted {
				row.Free++
			}
		}
	}
}

// addUsed counts GPUs that a pod in the namespace has.
func (n *nodeUsage) addUsed(gpus int64, namespace string, placeholder bool) {
	switch {
	case namespace != kube.SlaveNamespace:
		n.Pods += gpus
	case placeholder:
		n.Reserved += gpus
	default:
		n.HotPlugged += gpus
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
		all = append(all, u[name]...)
	}
	return all
}

// gpuResources returns the sorted names of the GPU resources that a node has from the device plugin, healthy or not.
func gpuResources(node *corev1.Node) []string { return gpusIn(node.Status.Capacity) }

// hasSignOfGPUs reports whether the Node object shows that there are GPUs. A DRA driver that is down leaves no ResourceSlice, so only the label remains.
func hasSignOfGPUs(node *corev1.Node) bool {
	return len(gpuResources(node)) > 0 || node.Labels[presentLabel] == "true"
}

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
