// Package reserve keeps the scheduler from giving hot-plugged GPUs to other pods. It does so with slave pods,
// which request the GPUs from the device plugin, or through a ResourceClaim, and run nothing.
package reserve

import (
	"cmp"
	"context"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve/dra"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const slavesPath = "/api/v1/namespaces/" + kube.SlaveNamespace + "/pods"

// Options are the configurable parts of a slave pod.
type Options struct {
	// Image returns the image that a slave pod runs.
	Image func(context.Context) (string, error)
	// KillPod kills a pod's containers through the runtime. Only a node with DRA needs it.
	KillPod func(ctx context.Context, namespace, pod string) error
	// CPU and Memory are both its requests and its limits.
	CPU, Memory resource.Quantity
	// SchedulerName is the scheduler that places it.
	SchedulerName string
	// DeviceClass is the default for a [Spec]. Empty means the DRA driver's own class.
	DeviceClass string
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

	dra     *dra.Node
	usesDRA atomic.Bool
	// awaitingClaim has the names of the slave pods whose claims are being created.
	awaitingClaim sync.Map
}

// NewPool returns a pool. Its cache of slave pods is filled only while [Pool.Run] runs.
// options is called for each request, so a change applies to the next slave pod.
func NewPool(cluster *kube.Cluster, kubelet *Kubelet, options func() Options) *Pool {
	return &Pool{
		kubelet: kubelet, cluster: cluster, options: options, dra: dra.NewNode(cluster, kubelet.dir),
		cache: slaveCache{broken: errNotListed, changed: make(chan struct{})},
	}
}

// Load reads what an earlier run of the daemon has saved in stateDir. It must be called before any other method.
// The returned task replaces [Pool.Run]. It also keeps the saved state up to date, and watches the kubelet's checkpoints.
func (p *Pool) Load(stateDir, bootID string, log *slog.Logger) (run func(context.Context)) {
	file := filepath.Join(stateDir, "dra-devices.json")
	p.dra.LoadUUIDs(file, bootID)
	return func(ctx context.Context) {
		var tasks sync.WaitGroup
		defer tasks.Wait()
		tasks.Go(func() { p.dra.SaveUUIDs(ctx, file, bootID, log) })
		tasks.Go(func() { p.dra.WatchCheckpoints(ctx, log) })
		p.Run(ctx)
	}
}

// CheckKubelet fails unless the kubelet's PodResources service answers.
func (p *Pool) CheckKubelet(ctx context.Context) error {
	_, err := p.kubelet.list(ctx)
	return err
}

// Settings returns the [Options.Settings] that are in force.
func (p *Pool) Settings() string { return p.options().Settings }

// Close ends the connection to the kubelet.
func (p *Pool) Close() error { return p.kubelet.Close() }

// Spec describes the container that GPUs are reserved for, and on what terms.
type Spec struct {
	Target target.Target
	Gang   string
	Terms  target.Terms
	// Resource is the kind of device, under the name that the device plugin has for it. Empty means [Resource].
	Resource string
	// DeviceClass is for a node with DRA. Empty means that of the [Options].
	DeviceClass string
	// Grace is the termination grace period of the target's pod, which its slave pods must outlast.
	Grace    time.Duration
	Priority target.Priority
}

// isPlaceholder reports whether the spec is for no container yet.
func (s Spec) isPlaceholder() bool { return s.Target == target.Target{} }

func (s Spec) priorityClass() string {
	if s.Priority.FromTarget {
		return s.Priority.Class
	}
	return kube.PriorityClass
}

func (s Spec) resource() corev1.ResourceName {
	return corev1.ResourceName(cmp.Or(s.Resource, Resource))
}

// WithImage returns a pool whose slave pods have another image, for [Pool.DryRun].
func (p *Pool) WithImage(image string) *Pool {
	options := p.options()
	options.Image = func(context.Context) (string, error) { return image, nil }
	other := NewPool(p.cluster, p.kubelet, func() Options { return options })
	other.usesDRA.Store(p.usesDRA.Load())
	return other
}
