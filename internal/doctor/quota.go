package doctor

import (
	"context"
	"fmt"

	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// quota checks that this node's GPUs count against their namespaces' quotas.
func (c checker) quota(ctx context.Context, client *kube.Client) findings {
	const effect = ", so no ResourceQuota caps this node's GPUs, and `kubectl get gpuattachments` does not show them"
	missing, err := client.Missing(ctx, kube.QuotaPermissions())
	if err != nil {
		return warn(explain(err))
	} else if len(missing) > 0 {
		return warn("the credential may not "+missing[0].String()+effect, advice.Setup())
	}
	switch uncounted, on, err := c.parts.Uncounted(ctx); {
	case err != nil:
		return warn(explain(err))
	case !on:
		return warn("the cluster lacks the CRD of GPUAttachments"+effect, advice.Setup())
	case uncounted > 0:
		return warn(fmt.Sprintf("no GPUAttachment could be created yet for %s", advice.CountOf(uncounted, "attached GPU")),
			"see `kubectl get resourcequota -A` for a namespace that is over its quota, or set log_level to debug for the cause")
	}
	return ok("each attached GPU has a GPUAttachment")
}
