package cri

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// imageAge is how long the sandbox image is remembered. To name it, containerd 2 has to describe a whole sandbox.
const imageAge = time.Minute

type knownImage struct {
	name, runtime string
	at            time.Time
}

// SandboxImage returns the image that the runtime's sandboxes run, which the node is sure to have.
// It fails while the runtime does not answer, also if it remembers one.
func (r *Runtime) SandboxImage(ctx context.Context) (string, error) {
	runtime, err := r.Version(ctx)
	if err != nil {
		return "", err
	}
	if known := r.image.Load(); known != nil && known.runtime == runtime && time.Since(known.at) < imageAge {
		return known.name, nil
	}
	name, err := r.askImage(ctx)
	if err == nil {
		r.image.Store(&knownImage{name: name, runtime: runtime, at: time.Now()})
	}
	return name, err
}

func (r *Runtime) askImage(ctx context.Context) (string, error) {
	reply, err := r.service.Status(ctx, &runtimeapi.StatusRequest{Verbose: true})
	if err != nil {
		return "", err
	}
	var config struct{ SandboxImage string }
	if json.Unmarshal([]byte(reply.GetInfo()["config"]), &config) == nil && config.SandboxImage != "" {
		return config.SandboxImage, nil
	}

	// containerd 2 and Docker tell it only of a sandbox. The newest has the one that is configured now.
	list, err := r.service.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{Filter: &runtimeapi.PodSandboxFilter{
		State: &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY},
	}})
	if err != nil {
		return "", err
	}
	sandboxes := list.GetItems()
	slices.SortFunc(sandboxes, func(a, b *runtimeapi.PodSandbox) int { return cmp.Compare(b.GetCreatedAt(), a.GetCreatedAt()) })
	for _, sandbox := range sandboxes {
		if image, err := r.imageOf(ctx, sandbox.GetId()); image != "" || err != nil && !unknownID(err) {
			return image, err
		}
	}
	return "", api.Errorf(api.ErrUnsupported, "the container runtime does not name its sandbox image: set image under [slave_pod] in the config file")
}

// imageOf returns a sandbox's image, or "" if the runtime does not tell it.
func (r *Runtime) imageOf(ctx context.Context, sandboxID string) (string, error) {
	reply, err := r.service.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: sandboxID, Verbose: true})
	if err != nil {
		return "", err
	}
	var info struct{ Image string }
	if json.Unmarshal([]byte(reply.GetInfo()["info"]), &info) == nil && info.Image != "" {
		return info.Image, nil
	}
	if name, err := r.name(ctx); name != dockerName {
		return "", err
	}
	got, err := r.inspect(ctx, sandboxID)
	return got.Config.Image, err
}
