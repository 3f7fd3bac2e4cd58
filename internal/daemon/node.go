package daemon

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/allocate"
	"github.com/gpuhotplug/gpuhotplug/internal/cgroup"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/cri"
	"github.com/gpuhotplug/gpuhotplug/internal/cri/nri"
	"github.com/gpuhotplug/gpuhotplug/internal/discover"
	"github.com/gpuhotplug/gpuhotplug/internal/doctor"
	"github.com/gpuhotplug/gpuhotplug/internal/doctor/accessaudit"
	"github.com/gpuhotplug/gpuhotplug/internal/hotplug"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/driverfiles"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/gpu"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand"
	"github.com/gpuhotplug/gpuhotplug/internal/quota"
	"github.com/gpuhotplug/gpuhotplug/internal/reconcile"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// environment is what stays the same for the life of the process.
type environment struct {
	config   *config.Live
	cgroups  cgroup.Hierarchy
	follower *discover.Follower
	driver   *gpu.Driver
	log      *slog.Logger
}

// node has the parts that depend on where the kubelet and the runtime are. It is built again when they move.
// Nothing that the parts connect to has to be running yet.
type node struct {
	env environment
	// paths are those that runtime and pool were dialled at.
	paths      discover.Paths
	ledgerFile *ledger.File
	ledger     *ledger.Ledger
	cluster    *kube.Cluster
	recorder   *kube.Recorder
	runtime    *cri.Runtime
	pool       *reserve.Pool
	// runPool is the task from [reserve.Pool.Load].
	runPool func(context.Context)

	quota       *quota.Controller
	allocator   *allocate.Allocator
	reconciler  *reconcile.Reconciler
	manager     *hotplug.Manager
	selfService *selfservice.Service
	podRequests *ondemand.Service
	onDemand    *ondemand.Node
	nri         *nri.Plugin
	auditor     *accessaudit.Auditor
	// doctor lacks its Config, which check fills in for each run.
	doctor doctor.Parts

	// serving ends with cancelRequests, which also cancels the requests in flight. stop ends everything else.
	serving              context.Context
	cancelRequests, stop func()
}

// newNode wires the parts together, and starts none of them. observers is nil for --doctor.
func newNode(env environment, observers *observers) (*node, error) {
	// cfg is only for the keys that a reload does not change. The parts read the others from env.config when they need them.
	cfg, log := env.config.Get(), env.log
	text, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, fmt.Errorf("read the boot ID: %w", err)
	}
	bootID := strings.TrimSpace(string(text))
	n := &node{env: env, paths: env.follower.Paths(), cluster: kube.NewCluster(cfg.Kubeconfig, bootID)}
	if cfg.Doctor { // a daemon may be running, or about to start
		n.ledger = ledger.Peek(cfg.StateDir)
	} else if n.ledgerFile, err = ledger.Open(cfg.StateDir, log); err != nil {
		return nil, err
	} else {
		n.ledger = n.ledgerFile.Ledger
	}
	n.ledger.Update(func(s *ledger.State) { s.Restart(bootID) })
	if n.runtime, err = cri.Dial(n.paths.CRISocket, cri.WithDockerSocket(cfg.DockerSocket)); err != nil {
		return nil, err
	}
	kubelet, err := reserve.DialKubelet(n.paths.KubeletDir)
	if err != nil {
		return nil, err
	}
	n.pool = reserve.NewPool(n.cluster, kubelet, func() reserve.Options { return slavePodOptions(env.config.Get().SlavePod, n.runtime) })
	n.runPool = n.pool.Load(cfg.StateDir, bootID, log)
	n.recorder = kube.NewRecorder(n.cluster, log)
	events := func(e target.Event) {
		if n.recorder.Record(e); observers != nil {
			observers.feed.Notice(e)
			n.podRequests.Notice(e)
		}
	}
	host := container.NewHost(env.cgroups)
	finder := driverfiles.NewLiveFinder(env.driver, func() driverfiles.Settings { return env.config.Get().DriverFileSettings() })
	podDir := onDemandDir(cfg)
	files := host.Files(finder.Find).WithOnDemand(podDir.Command(), podDir.Wrapper())
	describer := podDescriber{n.cluster, env.config}
	pods := reserve.PodChecker{Cluster: describer, Runtime: n.runtime}
	waited := func(string, error, time.Duration) {}
	if observers != nil {
		waited = observers.metrics.Waited
	}

	n.quota = quota.New(quota.Dependencies{Ledger: n.ledger, Cluster: n.cluster, Events: events, Uptime: uptime, Log: log})
	placeholders := &reserve.Placeholders{Pool: n.pool}
	n.allocator = allocate.New(allocate.Dependencies{
		Ledger: n.ledger, Reserver: placeholders, Placeholders: placeholders, Quota: n.quota, Pool: n.pool, Pods: pods, Driver: env.driver,
		Waited: waited, Uptime: uptime, Log: log,
	})
	n.reconciler = reconcile.New(reconcile.Dependencies{
		Ledger: n.ledger, Pods: pods, Runtime: n.runtime, Slaves: n.pool, Driver: env.driver, Devices: host, Processes: host, Files: files,
		IsReserving: n.allocator.IsReserving, KeepForQueue: n.allocator.KeepForQueue, Events: events, Uptime: uptime, Log: log,
	})
	n.manager = hotplug.New(hotplug.Dependencies{
		Ledger: n.ledger, Allocator: n.allocator, Reconciler: n.reconciler, Quota: n.quota, Cluster: describer, Driver: env.driver, Events: events, Uptime: uptime,
	})
	n.nri = nri.New(n.paths.CRISocket, restorer{n.reconciler, n.runtime, host, files}, log)
	n.auditor = accessaudit.New(accessaudit.Parts{
		Ledger: n.ledger, Cluster: n.cluster, Runtime: n.runtime, Pool: n.pool, Driver: env.driver, Host: host, Log: log,
	})
	n.doctor = doctor.Parts{
		Reload: loadConfig, Root: "/", Paths: n.paths,
		Ledger: n.ledger, Cluster: n.cluster, Runtime: n.runtime, Pool: n.pool, Host: host, Driver: env.driver, Manager: n.manager, Auditor: n.auditor, NRI: n.nri,
	}
	if observers != nil {
		n.podRequests = ondemand.New(ondemand.Dependencies{Manager: n.manager, Queue: n.allocator, Config: env.config, Count: observers.metrics.Operation, Log: log})
		n.manager.Observe(func(all []api.Attachment) {
			observers.feed.Update(all)
			n.podRequests.Update(all)
		}, observers.chargeback.Update)
		n.onDemand = ondemand.NewNode(ondemand.NodeDependencies{
			Service: n.podRequests, Config: env.config, Dir: podDir, KubeletDir: n.paths.KubeletDir, Kubelet: kubelet, Runtime: n.runtime, Host: host,
			Capacity: n.allocator.Capacity, DriverFiles: finder.Find, Inject: files.Inject, Log: log,
		})
		n.doctor.OnDemand, n.doctor.Uncounted = n.onDemand.Describe, n.quota.Uncounted
		n.selfService = selfservice.New(env.config, n.cluster, &annotationAudit{next: n.manager, log: log, count: observers.metrics.Operation}, events)
		n.doctor.Requests = &doctor.Requests{Queue: n.allocator.Queue, Explain: n.explainRequests}
	}
	return n, nil
}

func slavePodOptions(settings config.SlavePod, runtime *cri.Runtime) reserve.Options {
	options := reserve.Options{Image: runtime.SandboxImage, CPU: settings.CPU, Memory: settings.Memory, SchedulerName: settings.SchedulerName, DeviceClass: settings.DeviceClass}
	options.Settings = fmt.Sprintf("cpu=%v memory=%v scheduler_name=%s image=%s", &settings.CPU, &settings.Memory, settings.SchedulerName, settings.Image)
	options.KillPod = runtime.KillPod
	if settings.Image != "" {
		options.Image = func(context.Context) (string, error) { return settings.Image, nil }
	}
	return options
}

// uptime keeps counting during a suspend and through a restart of the daemon, and no step of the wall clock changes it.
func uptime() ledger.Uptime {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // every kernel that has pidfds has this clock
	return ledger.Uptime(now.Nano())
}

func (n *node) start() {
	n.serving, n.cancelRequests = context.WithCancel(context.Background())
	ctx, cancel := context.WithCancel(context.Background())
	writeLedger := func(ctx context.Context) { n.ledger.Run(ctx, n.env.log) }
	var tasks sync.WaitGroup
	for _, task := range []func(context.Context){
		writeLedger, n.runPool, n.recorder.Run, n.auditor.Run, n.selfService.Run, n.podRequests.Run, n.onDemand.Run,
		n.nri.Run, n.quota.Run, n.allocator.Run, n.reconciler.Run,
	} {
		tasks.Go(func() { task(ctx) })
	}
	n.stop = sync.OnceFunc(func() {
		cancel()
		tasks.Wait()
		if err := n.ledger.Sync(); err != nil {
			n.env.log.Error("the ledger on disk is out of date", "error", err)
		}
		for _, part := range []io.Closer{n.cluster, n.pool, n.runtime, n.ledgerFile} {
			_ = part.Close() // nothing is buffered
		}
	})
}
