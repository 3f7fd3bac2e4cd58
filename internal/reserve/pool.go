// Package reserve keeps the scheduler from giving hot-plugged GPUs to other pods. It does so with slave pods,
// which request the GPUs and run nothing.
package reserve

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const slavesPath = "/api/v1/namespaces/" + kube.SlaveNamespace + "/pods"

// Options are the configurable parts of a slave pod.
type Options struct {
	// Image returns the image that a slave pod runs.
	Image func(context.Context) (string, error)
	// CPU and Memory are both its requests and its limits.
	CPU, Memory resource.Quantity
	// SchedulerName is the scheduler that places it.
	SchedulerName string
	// Settings is a text that differs whenever one of the options does.
	Settings string
}

// Pool creates, watches and deletes this node's slave pods.
type Pool struct {
	kubelet  *Kubelet
	cluster  *kube.Cluster
	options  func() Options
	cache    slaveCache
	prefetch async.Prefetch[podInputs]
}

// NewPool returns a pool. Its cache of slave pods is filled only while [Pool.Run] runs.
// options is called for each request, so a change applies to the next slave pod.
func NewPool(cluster *kube.Cluster, kubelet *Kubelet, options func() Options) *Pool {
	return &Pool{kubelet: kubelet, cluster: cluster, options: options, cache: slaveCache{broken: errNotListed, changed: make(chan struct{})}}
}

// Allocations is [Kubelet.Allocations].
func (p *Pool) Allocations(ctx context.Context) (Allocations, error) {
	return p.kubelet.Allocations(ctx)
}

// Allocatable is [Kubelet.Allocatable].
func (p *Pool) Allocatable(ctx context.Context) ([]Device, error) { return p.kubelet.Allocatable(ctx) }

// Settings returns the [Options.Settings] that are in force.
func (p *Pool) Settings() string { return p.options().Settings }

// Close ends the connection to the kubelet.
func (p *Pool) Close() error { return p.kubelet.Close() }

// Spec describes the container that GPUs are reserved for, and on what terms.
type Spec struct {
	Target target.Target
	Gang   string
	Terms  target.Terms
	// Resource is the extended resource that the slave pods request. Empty means [Resource].
	Resource string
	// Grace is the termination grace period of the target's pod, which its slave pods must outlast.
	Grace    time.Duration
	Priority target.Priority
}

// isPlaceholder reports whether the spec is for no container yet.
func (c Spec) isPlaceholder() bool { return c.Target == target.Target{} }

func (c Spec) priorityClass() string {
	if c.Priority.FromTarget {
		return c.Priority.Class
	}
	return kube.PriorityClass
}

func (c Spec) resource() corev1.ResourceName {
	return corev1.ResourceName(cmp.Or(c.Resource, Resource))
}

// Reservation is a slave pod and the GPUs that the kubelet gave it.
type Reservation struct {
	Slave     string
	DeviceIDs []string
}

// CreateSlaves creates a number of slave pods with gpusEach GPUs, and waits until the kubelet has admitted all of them.
// On an error it also returns the pods that may exist, for the caller to release.
//
// It returns as soon as ctx ends. The API server may still complete a create that was cut short, even after the
// release that was meant to undo it, so the caller must also delete the orphans that appear in [Pool.Slaves].
func (p *Pool) CreateSlaves(ctx context.Context, spec Spec, pods, gpusEach int) ([]Reservation, error) {
	inputs, err := p.takePrefetched(ctx)
	if err != nil {
		return nil, err
	}
	if err := checkAdvertised(inputs.node, spec.resource(), pods*gpusEach); err != nil {
		return nil, err
	}
	reservations, errs := make([]Reservation, pods), make([]error, pods)
	var creating sync.WaitGroup
	for i := range reservations {
		pod := manifest(spec, gpusEach, inputs.node, inputs.image, inputs.options)
		reservations[i].Slave = pod.Name
		creating.Go(func() { errs[i] = p.create(ctx, slavesPath, pod) })
	}
	creating.Wait()
	if err := joinDistinct(errs); err != nil {
		return reservations, err
	}
	err = p.awaitDevices(ctx, reservations, gpusEach)
	if errors.Is(err, api.ErrInsufficient) {
		err = cmp.Or(p.checkSchedulerView(ctx, inputs.node, spec.resource()), err)
	}
	return reservations, err
}

// CreatePlaceholder creates a slave pod for a spec without a target. It does not wait for the scheduler.
func (p *Pool) CreatePlaceholder(ctx context.Context, spec Spec) (string, error) {
	inputs, err := p.prepare(ctx)
	if err != nil {
		return "", err
	}
	pod := manifest(spec, 1, inputs.node, inputs.image, inputs.options)
	return pod.Name, p.create(ctx, slavesPath, pod)
}

// joinDistinct is [errors.Join] without repeated messages. The pods of one request usually fail for the same reason.
func joinDistinct(errs []error) error {
	var distinct []error
	for _, err := range errs {
		if err != nil && !slices.ContainsFunc(distinct, func(seen error) bool { return seen.Error() == err.Error() }) {
			distinct = append(distinct, err)
		}
	}
	return errors.Join(distinct...)
}

// DryRun makes every check that CreateSlaves makes before the pod reaches the scheduler. It creates nothing.
func (p *Pool) DryRun(ctx context.Context, spec Spec, gpus int) error {
	inputs, err := p.prepare(ctx)
	if err != nil {
		return err
	}
	if err := checkAdvertised(inputs.node, spec.resource(), gpus); err != nil {
		return err
	}
	return p.create(ctx, slavesPath+"?dryRun=All", manifest(spec, gpus, inputs.node, inputs.image, inputs.options))
}

// WithImage returns a pool whose slave pods have another image, for [Pool.DryRun].
func (p *Pool) WithImage(image string) *Pool {
	options := p.options()
	options.Image = func(context.Context) (string, error) { return image, nil }
	return NewPool(p.cluster, p.kubelet, func() Options { return options })
}

// create posts a slave pod, and adapts it to a cluster that rejects the usual manifest.
func (p *Pool) create(ctx context.Context, path string, pod *corev1.Pod) error {
	client, _, err := p.cluster.Connect(ctx)
	if err != nil {
		return err
	}
	err = client.Create(ctx, path, pod, nil)
	if apierrors.IsForbidden(err) && strings.Contains(err.Error(), refusedBySCC) {
		// On OpenShift a fixed user ID needs a grant of the SCC nonroot-v2. Without one, the SCC restricted-v2,
		// which everyone may use, assigns an ID from the namespace's range.
		pod.Spec.SecurityContext.RunAsUser, pod.Spec.SecurityContext.RunAsGroup = nil, nil
		err = client.Create(ctx, path, pod, nil)
	}
	if apierrors.IsInvalid(err) && strings.Contains(err.Error(), "lifecycle.preStop") {
		pod.Spec.Containers[0].Lifecycle = nil // before Kubernetes 1.30 there is no sleep action
		err = client.Create(ctx, path, pod, nil)
	}
	return explainCreateError(ctx, client, err)
}
