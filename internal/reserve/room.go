package reserve

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// podsAtOnce is how many pods are fetched concurrently.
const podsAtOnce = 8

// Room describes what the node has left for slave pods, and fails if that is too little for one. It ignores GPUs.
// It repeats the scheduler's accounting, because asking the scheduler would take a real pod.
func (p *Pool) Room(ctx context.Context) (string, error) {
	left, err := p.unrequested(ctx)
	if err != nil {
		return "", err
	}
	if err := checkFit(left, p.requests(1)); err != nil {
		return "", err
	}
	return fmt.Sprintf("left for slave pods: %v pod slots, %v CPU, %d MiB", left.Pods(), left.Cpu(), left.Memory().Value()>>20), nil
}

// CheckRoom fails with [api.ErrInsufficient] if the scheduler would refuse a number of slave pods with gpusEach GPUs
// for lack of pod slots, CPU, memory or GPUs. It creates no pod, and its error names no other pod.
func (p *Pool) CheckRoom(ctx context.Context, spec Spec, pods, gpusEach int) error {
	left, err := p.unrequested(ctx)
	if err != nil {
		return err
	}
	need := p.requests(pods)
	if p.DeviceClass(spec) == "" { // only the scheduler knows which devices are free for a claim
		need[spec.resource()] = count(pods * gpusEach)
	}
	return checkFit(left, need)
}

func count(n int) resource.Quantity { return *resource.NewQuantity(int64(n), resource.DecimalSI) }

// requests returns what a number of slave pods request in total, apart from GPUs.
func (p *Pool) requests(pods int) corev1.ResourceList {
	options := p.options()
	cpu, memory := options.CPU.DeepCopy(), options.Memory.DeepCopy()
	cpu.Mul(int64(pods))
	memory.Mul(int64(pods))
	return corev1.ResourceList{corev1.ResourcePods: count(pods), corev1.ResourceCPU: cpu, corev1.ResourceMemory: memory}
}

// unrequested returns the node's allocatable resources minus the requests of its pods.
func (p *Pool) unrequested(ctx context.Context) (corev1.ResourceList, error) {
	node, err := p.cluster.Node(ctx)
	if err != nil {
		return nil, err
	}
	pods, err := p.pods(ctx)
	if err != nil {
		return nil, err
	}
	left := node.Status.Allocatable.DeepCopy()
	for _, pod := range pods {
		if pod == nil || finished(pod) {
			continue
		}
		requested := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{UseStatusResources: true})
		requested[corev1.ResourcePods] = count(1)
		for name, rest := range left {
			// The result can be negative: a GPU that becomes unhealthy stops being allocatable, but is still requested.
			if rest.Sub(requested[name]); rest.Sign() < 0 {
				rest = count(0)
			}
			left[name] = rest
		}
	}
	return left, nil
}

// pods returns the node's pods, with nil for each one that has been deleted.
// Their names come from the kubelet, because the daemon's credential may not list pods.
func (p *Pool) pods(ctx context.Context) ([]*corev1.Pod, error) {
	reply, err := p.kubelet.list(ctx)
	if err != nil {
		return nil, err
	}
	pods := make([]*corev1.Pod, len(reply.GetPodResources()))
	fetching, ctx := errgroup.WithContext(ctx)
	fetching.SetLimit(podsAtOnce)
	for i, listed := range reply.GetPodResources() {
		fetching.Go(func() (err error) {
			pods[i], err = p.cluster.PodObject(ctx, listed.GetNamespace(), listed.GetName())
			return err
		})
	}
	return pods, fetching.Wait()
}

// checkFit names every resource of which less is left than needed, in the scheduler's words.
func checkFit(left, need corev1.ResourceList) error {
	var reasons []string
	advice := "make room on the node"
	for _, name := range slices.Sorted(maps.Keys(need)) {
		needed, rest := need[name], left[name]
		if rest.Cmp(needed) >= 0 {
			continue
		}
		reason := "Insufficient " + string(name)
		if name == corev1.ResourcePods {
			reason = "Too many pods"
		} else if strings.HasPrefix(string(name), vendorPrefix) {
			advice = "make room on the node or look for an unhealthy GPU with `gpuhotplugctl gpus`"
		}
		reasons = append(reasons, fmt.Sprintf("%s: %v needed, %v left", reason, &needed, &rest))
	}
	if len(reasons) == 0 {
		return nil
	}
	return api.Errorf(api.ErrInsufficient, "the scheduler has no room for a slave pod (%s): %s, then retry", strings.Join(reasons, "; "), advice)
}
