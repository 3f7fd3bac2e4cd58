package reserve

import (
	"os"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
)

// This file detects GPU managers that we do not support. With them, the kubelet's allocations do not fully
// describe who may use a GPU.

func managedBy(manager, evidence string) error {
	return api.Errorf(api.ErrUnsupported, "this node's GPUs are managed by %s (found %s): use a node with NVIDIA's device plugin or DRA driver alone, without MPS", manager, evidence)
}

func refuseGPUManager(devices []*podresources.ContainerDevices) error {
	for _, d := range devices {
		if d.GetResourceName() == "tencent.com/vcuda-core" {
			return managedBy("gpu-manager", "the resource "+d.GetResourceName())
		}
	}
	return nil
}

// defaultMPSRoot is where, under NVIDIA's Helm chart, the MPS control daemon keeps a directory for each resource.
const defaultMPSRoot = "/run/nvidia/mps"

// refuseMPS looks for the file that the control daemon keeps while it runs,
// because device IDs under MPS look the same as under time-slicing.
func refuseMPS(root string, allocatable []Device) error {
	for _, d := range allocatable {
		if !device.IsReplica(d.ID) {
			continue
		}
		started := filepath.Join(root, d.Resource, ".started")
		if _, err := os.Stat(started); err == nil {
			return managedBy("MPS", started)
		}
	}
	return nil
}

// refuseByNodeMetadata checks the Node's labels and annotations, which also reveal MPS with a non-default root.
func refuseByNodeMetadata(node *corev1.Node) error {
	const capable, strategy, hami = "nvidia.com/mps.capable", "nvidia.com/gpu.sharing-strategy", "hami.io/node-nvidia-register"
	const gkeStrategy = "cloud.google.com/gke-gpu-sharing-strategy"
	switch {
	case node.Labels[capable] == "true":
		return managedBy("MPS", "the label "+capable)
	case node.Labels[strategy] == "mps":
		return managedBy("MPS", "the label "+strategy)
	case node.Labels[gkeStrategy] == "mps":
		return managedBy("MPS", "the label "+gkeStrategy)
	case node.Annotations[hami] != "":
		return managedBy("HAMi", "the annotation "+hami)
	}
	return nil
}
