package doctor

import (
	"context"
	"path/filepath"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/discover"
)

func (c checker) kubelet(ctx context.Context) findings {
	socket := filepath.Join(c.parts.Paths.KubeletDir, "pod-resources", "kubelet.sock")
	err := c.parts.Pool.CheckKubelet(ctx)
	if err == nil {
		return ok("PodResources at %s", socket)
	}
	cause, remedy := explain(err)
	if status.Code(err) == codes.Unimplemented {
		cause, remedy = socket+" does not serve PodResources", "set kubelet_dir in "+advice.Settings()+" to the kubelet's --root-dir"
	}
	if c.parts.Config.KubeletDir != "" {
		if k, err := (discover.Host{Root: c.parts.Root}).Find(); err == nil && !sameFile(k.KubeletDir, c.parts.Paths.KubeletDir) {
			remedy = "the kubelet is in " + k.KubeletDir + ": correct or remove kubelet_dir in " + advice.Settings() + ", then run " + advice.Apply()
		}
	}
	return fail(socketProblem(socket, "PodResources socket", cause), remedy)
}
