package main

import (
	"cmp"
	"context"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

func (s *service) Containers(ctx context.Context) (api.ContainersResult, error) {
	return call(ctx, s, (*node).containers)
}

// containers asks the runtime, since the credential may not list pods.
func (n *node) containers(ctx context.Context) (api.ContainersResult, error) {
	running, err := n.runtime.Containers(ctx)
	var names []api.ContainerRef
	for _, t := range running {
		if t.Namespace != kube.SlaveNamespace {
			names = append(names, api.ContainerRef{Namespace: t.Namespace, Pod: t.Pod, Container: t.Container})
		}
	}
	slices.SortFunc(names, func(a, b api.ContainerRef) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod), cmp.Compare(a.Container, b.Container))
	})
	return api.ContainersResult{Containers: slices.Compact(names)}, err
}
