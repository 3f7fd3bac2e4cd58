package cri

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// SandboxImage returns the image that the runtime's sandboxes run, which the node is sure to have.
func (r *Runtime) SandboxImage(ctx context.Context) (string, error) {
	reply, err := r.service.Status(ctx, &runtimeapi.StatusRequest{Verbose: true})
	if err != nil {
		return "", err
	}
	var config struct{ SandboxImage string }
	if json.Unmarshal([]byte(reply.GetInfo()["config"]), &config) == nil && config.SandboxImage != "" {
		return config.SandboxImage, nil
	}

	// containerd 2 tells it only of a sandbox. The newest has the one that is configured now.
	list, err := r.service.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{Filter: &runtimeapi.PodSandboxFilter{
		State: &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY},
	}})
	if err != nil {
		return "", err
	}
	sandboxes := list.GetItems()
	slices.SortFunc(sandboxes, func(a, b *runtimeapi.PodSandbox) int { return cmp.Compare(b.GetCreatedAt(), a.GetCreatedAt()) })
	for _, sandbox := range sandboxes {
		reply, err := r.service.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: sandbox.GetId(), Verbose: true})
		if err != nil && status.Code(err) != codes.NotFound {
			return "", err
		}
		var info struct{ Image string }
		if json.Unmarshal([]byte(reply.GetInfo()["info"]), &info) == nil && info.Image != "" {
			return info.Image, nil
		}
	}
	return "", api.Errorf(api.ErrUnsupported, "the container runtime does not name its sandbox image: set image under [slave_pod] in the config file")
}
