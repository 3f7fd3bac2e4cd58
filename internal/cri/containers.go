package cri

import (
	"context"
	"errors"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Containers returns the kubelet's running containers by ID. It makes one call to the runtime.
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

// KillPod kills the running containers of a pod.
func (r *Runtime) KillPod(ctx context.Context, namespace, pod string) error {
	running, err := r.Containers(ctx)
	for id, t := range running {
		if t.Namespace == namespace && t.Pod == pod {
			_, stopErr := r.service.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: id})
			err = errors.Join(err, stopErr)
		}
	}
	return err
}
