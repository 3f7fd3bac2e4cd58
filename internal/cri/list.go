package cri

import (
	"cmp"
	"context"
	"slices"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// Names returns the names of the kubelet's running containers, sorted.
func (r *Runtime) Names(ctx context.Context) ([]api.ContainerRef, error) {
	list, err := r.service.ListContainers(ctx, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{
		State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING},
	}})
	if err != nil {
		return nil, err
	}
	var names []api.ContainerRef
	for _, c := range list.GetContainers() {
		if labels := c.GetLabels(); labels[podLabel] != "" {
			names = append(names, api.ContainerRef{Namespace: labels[namespaceLabel], Pod: labels[podLabel], Container: labels[containerLabel]})
		}
	}
	slices.SortFunc(names, func(a, b api.ContainerRef) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod), cmp.Compare(a.Container, b.Container))
	})
	return slices.Compact(names), nil
}
