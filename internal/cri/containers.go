package cri

import (
	"context"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Containers returns the kubelet's running containers by ID, in one call.
func (r *Runtime) Containers(ctx context.Context) (map[string]target.Target, error) {
	list, err := r.service.ListContainers(ctx, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{
		State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING},
	}})
	if err != nil {
		return nil, err
	}
	running := map[string]target.Target{}
	for _, c := range list.GetContainers() {
		labels := c.GetLabels()
		t := target.Target{Namespace: labels[namespaceLabel], Pod: labels[podLabel], PodUID: labels[podUIDLabel], Container: labels[containerLabel]}
		if t.Complete() {
			running[c.GetId()] = t
		}
	}
	return running, nil
}

// Getenv returns a variable that a container was started with, whether its pod or its image set it.
// It is empty when the runtime does not tell, as Docker's shims do not.
func (r *Runtime) Getenv(ctx context.Context, id, name string) (value string) {
	reply, err := r.service.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: id, Verbose: true})
	var info containerInfo
	if err != nil || decodeInfo(reply.GetInfo()["info"], &info) != nil || info.RuntimeSpec.Process == nil {
		return ""
	}
	for _, entry := range info.RuntimeSpec.Process.Env {
		if text, ok := strings.CutPrefix(entry, name+"="); ok {
			value = text
		}
	}
	return value
}
