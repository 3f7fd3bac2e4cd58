package doctor

import (
	"context"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/driverfiles"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

// checker has a method for each check that needs the daemon's components. The checks run concurrently, and do not modify it.
type checker struct {
	parts  Parts
	finder *driverfiles.Finder
}

// checks lists the checks for a request, in the order in which they are reported.
func (c checker) checks(req api.DoctorRequest) []check {
	// Each variable is the result of one check. Only the checks that need that check, directly or indirectly, may read it.
	var (
		inventory []device.GPU     // gpus
		noPods    bool             // runtime
		offered   []reserve.Device // device-plugin
		client    *kube.Client     // credential
		node      *corev1.Node     // api-server
	)
	needs := func(names ...string) []string { return names }
	checks := []check{
		{"config", nil, c.config},
		{"ledger", nil, c.ledger},
		{"driver", nil, c.driver},
		{"gpus", needs("driver"), func(context.Context) (found findings) {
			inventory, found = c.gpus()
			return found
		}},
		{"driver-files", needs("driver"), c.driverFiles},
		{"runtime", nil, func(ctx context.Context) (found findings) {
			noPods, found = c.runtime(ctx)
			return found
		}},
		{"nri", needs("runtime"), c.nriPlugin},
		{"kubelet", nil, c.kubelet},
		{"device-plugin", needs("kubelet"), func(ctx context.Context) (found findings) {
			offered, found = c.devices(ctx)
			return found
		}},
		{"offered-gpus", needs("gpus", "device-plugin"), func(context.Context) findings { return c.offeredGPUs(inventory, offered) }},
		{"credential", nil, func(context.Context) (found findings) {
			client, found = credential(c.parts.Config.Kubeconfig)
			return found
		}},
		{"api-server", needs("credential"), func(ctx context.Context) (found findings) {
			node, found = c.apiServer(ctx, client)
			return found
		}},
		{"permissions", needs("api-server"), func(ctx context.Context) findings { return permissions(ctx, client) }},
		{"admission-policy", needs("api-server"), func(ctx context.Context) findings { return admissionPolicy(ctx, client) }},
		{"node", needs("api-server"), func(context.Context) findings { return nodeState(node) }},
		{"slave-pod", needs("node", "runtime", "device-plugin"), func(ctx context.Context) findings {
			return append(c.dryRunSlavePod(ctx, offered, noPods), c.stuckSlavePods(ctx)...)
		}},
		{"room", needs("api-server", "device-plugin"), c.room},
		{"attachments", needs("runtime", "kubelet"), c.attachments},
		{"access", needs("gpus", "runtime", "kubelet"), func(ctx context.Context) findings { return c.access(ctx, inventory) }},
	}
	if c.parts.Uncounted != nil {
		checks = append(checks, check{"quota", needs("api-server"), func(ctx context.Context) findings { return c.quota(ctx, client) }})
	}
	if c.parts.Config.SelfService.On() {
		checks = append(checks, check{"self-service", needs("api-server"), func(ctx context.Context) findings { return selfService(ctx, client) }})
	}
	if c.parts.Config.OnDemand.Oversubscription > 0 && c.parts.OnDemand != nil {
		checks = append(checks, check{"on-demand", needs("device-plugin", "driver-files"), c.onDemand})
	}
	if req.Pod != "" {
		checks = append(checks,
			check{"pod", needs("gpus", "slave-pod", "room"), func(ctx context.Context) findings { return c.pod(ctx, req, offered) }},
			check{"pod-gpus", needs("gpus", "runtime", "kubelet"), func(ctx context.Context) findings { return c.podGPUs(ctx, req, inventory) }})
	}
	if req.Pod != "" && c.parts.Requests != nil {
		checks = append(checks, check{"pod-requests", needs("api-server"), func(ctx context.Context) findings { return c.podRequests(ctx, req) }})
	}
	return checks
}
