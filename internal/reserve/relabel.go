package reserve

import (
	"context"
	"errors"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// Relabel changes the target and the terms in a slave pod's labels and annotations. A spec without a target makes the pod a
// placeholder, and a placeholder also gets the spec's gang. The rest of the spec cannot change.
func (p *Pool) Relabel(ctx context.Context, slave string, spec Spec) error {
	if slave == "" {
		return errors.New("relabel a slave pod that has no name")
	}
	client, _, err := p.cluster.Connect(ctx)
	if err != nil {
		return err
	}
	labels, annotations := targetMetadata(spec)
	// A slave pod from an earlier release loses its old labels, which would otherwise still name the previous target.
	changedLabels := map[string]any{namespaceKey: nil, podKey: nil}
	for key, value := range labels {
		changedLabels[key] = value
	}
	changedAnnotations := map[string]any{}
	for key, value := range annotations {
		changedAnnotations[key] = value
	}
	if slaves, _, _ := p.cache.read(); spec.isPlaceholder() {
		changedAnnotations[placeholderKey], changedAnnotations[gangKey] = "true", nil
	} else if slaves[slave].Placeholder {
		changedAnnotations[placeholderKey], changedAnnotations[gangKey] = nil, spec.Gang
		changedAnnotations[reservedKey] = time.Now().UTC().Format(time.RFC3339)
	}
	patch := map[string]any{"metadata": map[string]any{"labels": changedLabels, "annotations": changedAnnotations}}
	if err := client.Patch(ctx, slavesPath+kube.Path(slave), patch, nil); err != nil {
		return kube.Unexpected(err)
	}
	return nil
}
