package ondemand

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/driverfiles"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/deviceplugin"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podapi"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podfiles"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podsocket"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// syncInterval is the time between two syncs at rest. They come faster after a pod was admitted, and after a failure.
const syncInterval = 15 * time.Second

// NodeDependencies are what a [Node] calls.
type NodeDependencies struct {
	Service *Service
	Config  *config.Live
	Dir     podfiles.Dir
	// KubeletDir is the kubelet's root directory.
	KubeletDir string
	Kubelet    Kubelet
	Runtime    Runtime
	Host       Locator
	// Capacity counts the node's devices of a resource.
	Capacity    func(ctx context.Context, resource string) (int, error)
	DriverFiles func() (driverfiles.Set, error)
	Inject      func(container.Ref) (changed bool, err error)
	Log         *slog.Logger
}

// Node makes on-demand GPUs available on the node. It advertises the units, serves their sockets, and completes the
// driver's files in the containers that have opted in.
type Node struct {
	deps       NodeDependencies
	plugin     *deviceplugin.Plugin
	sockets    *sockets
	containers *containerIndex
	// admitted has a value when the kubelet has given units to a container.
	admitted       chan struct{}
	resumeReleases func()
	// gpus is the last known capacity. It is kept while NVIDIA's device plugin restarts, so that pods are still admitted.
	gpus int

	mu sync.Mutex
	// injected has the version of the driver's files that each container has or is getting, by ID.
	injected map[string]string
	units    int
	failure  error
}

// NewNode returns a node, which does nothing until [Node.Run] is called. The service must have had its first [Service.Update].
func NewNode(deps NodeDependencies) *Node {
	n := &Node{
		deps: deps, containers: newContainerIndex(deps.Kubelet, deps.Runtime, deps.Host),
		admitted: make(chan struct{}, 1), injected: map[string]string{},
	}
	n.sockets = &sockets{dir: deps.Dir, handle: n.handler}
	n.resumeReleases = func() {}
	if n.sockets.existing() > 0 {
		n.resumeReleases = deps.Service.pauseReleases()
	}
	n.plugin = deviceplugin.New(deps.KubeletDir, func(units []string) ([]podfiles.Mount, error) {
		async.Notify(n.admitted)
		return n.sockets.assign(units)
	}, deps.Log)
	return n
}

func (n *Node) handler(unit string) podsocket.Handler {
	retries := rate.NewLimiter(retryRate, retryBurst)
	return func(ctx context.Context, pid int, req podapi.Request, reply podsocket.Reply) error {
		caller, err := n.containers.identify(ctx, unit, pid, retries)
		if err != nil {
			return err
		}
		return n.deps.Service.Handle(ctx, caller, req, reply)
	}
}

// Run keeps the node in step with the settings until ctx ends. If on-demand GPUs are turned off, no further pod gets units,
// but those that have them are still served.
func (n *Node) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer n.sockets.serving.Wait()
	defer tasks.Wait()
	tasks.Go(func() { n.plugin.Run(ctx) })
	newBackoff := func() wait.Backoff {
		return wait.Backoff{Duration: 250 * time.Millisecond, Factor: 1.3, Steps: math.MaxInt, Cap: syncInterval}
	}
	for backoff := newBackoff(); ; {
		reloaded, next := n.deps.Config.Changed(), (<-chan time.Time)(nil)
		if settings := n.deps.Config.Get(); settings.OnDemand.Oversubscription > 0 || n.sockets.count() > 0 || n.sockets.existing() > 0 {
			if n.setFailure(n.sync(ctx, settings, &tasks)) && ctx.Err() == nil {
				backoff = newBackoff()
			}
			next = time.After(backoff.Step())
		}
		select {
		case <-ctx.Done():
			return
		case <-reloaded:
		case <-n.admitted:
			backoff = newBackoff()
		case <-next:
		}
	}
}

func (n *Node) sync(ctx context.Context, settings config.Config, tasks *sync.WaitGroup) error {
	// This comes first, so that running containers reach the daemon whatever else is down.
	socketErr := n.sockets.ensure(ctx, max(n.sockets.count(), n.sockets.existing()), settings.OnDemand.Wait)
	set, findErr := n.deps.DriverFiles()
	filesErr := n.deps.Dir.Refresh(set)
	var advertiseErr error
	if filesErr == nil { // otherwise a container could not start
		advertiseErr = n.advertise(ctx, settings)
	}
	listErr := n.containers.refresh(ctx)
	if list := n.containers.current(); listErr == nil {
		n.deps.Service.Retain(func(t target.Target) bool { return len(list.unitsOf(t)) > 0 })
		if len(list.units) > 0 {
			n.resumeReleases()
		}
		n.injectFiles(ctx, list, set.Version, tasks)
	}
	return errors.Join(socketErr, findErr, filesErr, advertiseErr, listErr)
}

func (n *Node) advertise(ctx context.Context, settings config.Config) (err error) {
	units := 0
	if factor := settings.OnDemand.Oversubscription; factor > 0 {
		var gpus int
		if gpus, err = n.deps.Capacity(ctx, settings.SelfService.Resource); err == nil {
			n.gpus = gpus
		}
		// After a reboot, the kubelet fails a pod whose units are not advertised yet.
		if units = factor * n.gpus; n.gpus == 0 {
			units = n.sockets.count()
		}
	}
	err = errors.Join(err, n.sockets.ensure(ctx, units, settings.OnDemand.Wait))
	units = min(units, n.sockets.count())
	n.plugin.SetUnits(units)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.units = units
	return err
}

// setFailure records the outcome of a sync, and reports whether it is the first of a series of failures.
func (n *Node) setFailure(err error) (first bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	first, n.failure = err != nil && n.failure == nil, err
	if first {
		n.deps.Log.Warn("on-demand GPUs may be unavailable, and this will be retried", "error", err)
	}
	return first
}

// Describe says what the node advertises, or why it does not.
func (n *Node) Describe(context.Context) (string, error) {
	n.mu.Lock()
	units, failure := n.units, n.failure
	n.mu.Unlock()
	if failure != nil {
		return "", failure
	}
	return fmt.Sprintf("%d units of %s", units, podapi.Resource), n.plugin.Status()
}
