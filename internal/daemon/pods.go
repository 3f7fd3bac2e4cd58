package daemon

import (
	"context"
	"maps"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// podDescriber describes pods for the core, with the labels and the priority that the settings call for.
type podDescriber struct {
	cluster *kube.Cluster
	config  *config.Live
}

// Pod returns false when the API server says that there is no pod of that name.
func (d podDescriber) Pod(ctx context.Context, namespace, name string) (target.Pod, bool, error) {
	object, err := d.cluster.PodObject(ctx, namespace, name)
	if object == nil {
		return target.Pod{}, false, err
	}
	pod, cfg := kube.Describe(object, d.cluster.NodeName()), d.config.Get()
	maps.DeleteFunc(object.Labels, func(key, _ string) bool { return !slices.Contains(cfg.Chargeback.Labels, key) })
	pod.Labels = api.NewLabels(object.Labels)
	if cfg.SlavePod.Priority == config.PriorityTarget {
		pod.Priority = kube.PriorityOf(object)
	}
	return pod, true, nil
}
