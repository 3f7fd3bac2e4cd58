package cri

import (
	"cmp"
	"context"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// Names returns the names of the kubelet's running containers, sorted.
func (r *Runtime) Names(ctx context.Context) ([]api.ContainerRef, error) {
	running, err := r.Containers(ctx)
	if err != nil {
		return nil, err
	}
	var names []api.ContainerRef
	for _, t := range running {
		names = append(names, api.ContainerRef{Namespace: t.Namespace, Pod: t.Pod, Container: t.Container})
	}
	slices.SortFunc(names, func(a, b api.ContainerRef) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod), cmp.Compare(a.Container, b.Container))
	})
	return slices.Compact(names), nil
}
