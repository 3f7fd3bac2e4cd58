package reserve

import (
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// With these managers, a GPU in the kubelet's books is not the whole truth of who may use it.

func managedBy(manager, sign string) error {
	return api.Errorf(api.ErrUnsupported, "this node's GPUs are managed by %s (found %s): use a node with NVIDIA's device plugin alone, without MPS", manager, sign)
}

func refuseDRA(kubeletDir string) error {
	registry := filepath.Join(kubeletDir, "plugins_registry")
	entries, _ := os.ReadDir(registry) // without the folder, no plugin has registered
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), "gpu.nvidia.com") {
			return managedBy("DRA", filepath.Join(registry, entry.Name()))
		}
	}
	return nil
}

func refuseGPUManager(devices []*podresources.ContainerDevices) error {
	for _, d := range devices {
		if d.GetResourceName() == "tencent.com/vcuda-core" {
			return managedBy("gpu-manager", "the resource "+d.GetResourceName())
		}
	}
	return nil
}

// refuseByNode knows MPS by its labels, since its IDs are those of time-slicing.
func refuseByNode(node *corev1.Node) error {
	const capable, strategy, hami = "nvidia.com/mps.capable", "nvidia.com/gpu.sharing-strategy", "hami.io/node-nvidia-register"
	switch {
	case node.Labels[capable] == "true":
		return managedBy("MPS", "the label "+capable)
	case node.Labels[strategy] == "mps":
		return managedBy("MPS", "the label "+strategy)
	case node.Annotations[hami] != "":
		return managedBy("HAMi", "the annotation "+hami)
	}
	return nil
}
