package cri

import (
	"cmp"
	"context"
	"path"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// This file refuses containers that have a kernel of their own. The PID of one is that of a virtual machine
// or of gVisor's kernel, so a grant would seem to succeed and give the workload nothing.

const (
	crioHandlerAnnotation = "io.kubernetes.cri-o.RuntimeHandler"
	useRunc               = "run the pod under runc or crun (see its runtimeClassName), or request the GPU in its spec"
)

// checkNames refuses a runtime that one of its names or programs gives away.
func checkNames(names ...string) error {
	for _, name := range names {
		switch base := strings.ToLower(path.Base(name)); {
		case strings.Contains(base, "kata"):
			return ownKernel("Kata Containers", name)
		case strings.Contains(base, "runsc"), strings.Contains(base, "gvisor"):
			return ownKernel("gVisor", name)
		case base == "krun", base == "crun-vm":
			return ownKernel("a virtual machine monitor", name)
		}
	}
	return nil
}

func ownKernel(product, name string) error {
	return api.Errorf(api.ErrUnsupported, "the container runs under %s (%q), whose own kernel cannot be given a device from outside: %s",
		product, name, useRunc)
}

// checkShim accepts only containerd's shims for runc and its like. What the PID of another stands for is not known.
func checkShim(info containerInfo) error {
	if err := checkNames(info.RuntimeType, info.RuntimeOptions.BinaryName, info.RuntimeOptions.Runtime); err != nil {
		return err
	}
	switch path.Base(info.RuntimeType) {
	case ".", "io.containerd.runc.v2", "io.containerd.runc.v1", "io.containerd.runtime.v1.linux", "containerd-shim-runc-v2":
		return nil
	}
	return api.Errorf(api.ErrUnsupported, "the container runs under the containerd shim %q, which is not known to use the node's kernel: %s",
		info.RuntimeType, useRunc)
}

// checkHandler looks up a sandbox's runtime handler in CRI-O's configuration. Older releases tell only its name.
func (r *Runtime) checkHandler(ctx context.Context, sandboxID string) error {
	sandbox, err := r.service.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: sandboxID, Verbose: true})
	if err != nil {
		return err
	}
	reply, err := r.service.Status(ctx, &runtimeapi.StatusRequest{Verbose: true})
	if err != nil {
		return err
	}
	var info containerInfo
	var config struct {
		CRIO struct {
			DefaultRuntime string
			Runtimes       map[string]struct{ RuntimePath, RuntimeType string }
		}
	}
	if err := cmp.Or(decodeInfo(sandbox.GetInfo()["info"], &info), decodeInfo(reply.GetInfo()["config"], &config)); err != nil {
		return err
	}
	name := cmp.Or(sandbox.GetStatus().GetRuntimeHandler(), info.RuntimeSpec.Annotations[crioHandlerAnnotation], config.CRIO.DefaultRuntime)
	handler := config.CRIO.Runtimes[name]
	if err := checkNames(name, handler.RuntimePath); err != nil || handler.RuntimeType != "vm" {
		return err
	}
	return ownKernel("a virtual machine monitor", name)
}
