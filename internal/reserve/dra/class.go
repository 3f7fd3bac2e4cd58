package dra

import (
	"context"
	"encoding/json"

	resourcev1 "k8s.io/api/resource/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// These DeviceClasses come with NVIDIA's driver. Each selects all devices of its kind.
const (
	GPUClass = "gpu.nvidia.com"
	MIGClass = "mig.nvidia.com"
)

// CheckClass fails unless a DeviceClass exists and gives a container a GPU in the way that we do: through its device files alone.
// A class that sets the length of time slices is fine, because the GPU still goes to one claim.
func (n *Node) CheckClass(ctx context.Context, name string) error {
	client, _, err := n.cluster.Connect(ctx)
	if err != nil {
		return err
	}
	var class resourcev1.DeviceClass
	if err := client.Get(ctx, path("deviceclasses", name), &class); kube.IsNotFound(err, "deviceclasses", name) {
		return api.Errorf(api.ErrNotFound, "the cluster has no DeviceClass %q: choose one from `kubectl get deviceclasses`", name)
	} else if err != nil {
		return explain("get DeviceClass "+name, err)
	}
	for _, config := range class.Spec.Config {
		if config.Opaque == nil || config.Opaque.Driver != kube.DRADriver {
			continue
		}
		var parameters struct {
			Kind    string
			Sharing struct{ Strategy string }
		}
		_ = json.Unmarshal(config.Opaque.Parameters.Raw, &parameters) // the driver refuses to prepare a device with malformed parameters
		switch strategy := parameters.Sharing.Strategy; {
		case parameters.Kind == "VfioDeviceConfig":
			return api.Errorf(api.ErrUnsupported, "DeviceClass %s passes GPUs through to virtual machines, so no container could use them: choose another class", name)
		case strategy != "" && strategy != "TimeSlicing":
			return api.Errorf(api.ErrUnsupported, "DeviceClass %s shares GPUs through %.40q, whose server a running container cannot be connected to or cut off from: choose a class without sharing", name, strategy)
		}
	}
	return nil
}
