//go:build bench

package fleet

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"sync"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/allocate"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/hotplug"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/quota"
	"github.com/gpuhotplug/gpuhotplug/internal/reconcile"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice"
)

// daemon is one run of a node's daemon. It has the real core and the real clients of the API server and the kubelet,
// wired as in internal/daemon/node.go.
type daemon struct {
	cluster     *kube.Cluster
	ledger      *ledger.Ledger
	pool        *reserve.Pool
	quota       *quota.Controller
	manager     *hotplug.Manager
	selfService *selfservice.Service
	stop        func() error
}

func startDaemon(n *node, live *config.Live, log *slog.Logger) (*daemon, error) {
	file, err := ledger.Open(filepath.Join(n.dir, "state"), log)
	if err != nil {
		return nil, err
	}
	file.Ledger.Update(func(s *ledger.State) { s.Restart(n.bootID) })
	kubelet, err := reserve.DialKubelet(n.dir)
	if err != nil {
		return nil, err
	}
	d := &daemon{ledger: file.Ledger, cluster: kube.NewCluster(n.kubeconfig(), n.bootID)}
	slave := live.Get().SlavePod
	d.pool = reserve.NewPool(d.cluster, kubelet, func() reserve.Options {
		return reserve.Options{
			Image: func(context.Context) (string, error) { return image, nil }, CPU: slave.CPU, Memory: slave.Memory, SchedulerName: slave.SchedulerName,
		}
	})
	recorder := kube.NewRecorder(d.cluster, log)
	pods := reserve.PodChecker{Cluster: d.cluster, Runtime: n.kubelet}
	uptime := func() ledger.Uptime { return ledger.Uptime(time.Since(n.booted)) }
	d.quota = quota.New(quota.Dependencies{Ledger: file.Ledger, Cluster: d.cluster, Events: recorder.Record, Uptime: uptime, Log: log})
	placeholders := &reserve.Placeholders{Pool: d.pool}
	allocator := allocate.New(allocate.Dependencies{
		Ledger: file.Ledger, Reserver: placeholders, Placeholders: placeholders, Quota: d.quota, Pool: d.pool, Pods: pods, Driver: n.driver,
		Waited: func(string, error, time.Duration) {}, Uptime: uptime, Log: log,
	})
	reconciler := reconcile.New(reconcile.Dependencies{
		Ledger: file.Ledger, Pods: pods, Runtime: n.kubelet, Slaves: d.pool, Driver: n.driver, Devices: &n.kernel, Processes: &n.kernel, Files: &n.kernel,
		IsReserving: allocator.IsReserving, KeepForQueue: allocator.KeepForQueue, Events: recorder.Record, Uptime: uptime, Log: log,
	})
	d.manager = hotplug.New(hotplug.Dependencies{
		Ledger: file.Ledger, Allocator: allocator, Reconciler: reconciler, Quota: d.quota, Cluster: d.cluster, Driver: n.driver, Events: recorder.Record, Uptime: uptime,
	})
	d.selfService = selfservice.New(live, d.cluster, d.manager, recorder.Record)

	ctx, cancel := context.WithCancel(context.Background())
	writeLedger := func(ctx context.Context) { file.Ledger.Run(ctx, log) }
	var tasks sync.WaitGroup
	for _, task := range []func(context.Context){writeLedger, d.pool.Run, recorder.Run, d.selfService.Run, d.quota.Run, allocator.Run, reconciler.Run} {
		tasks.Go(func() { task(ctx) })
	}
	d.stop = sync.OnceValue(func() error {
		cancel()
		tasks.Wait()
		return errors.Join(file.Ledger.Sync(), d.pool.Close(), file.Close())
	})
	return d, nil
}

// checkSynced fails until the daemon has listed everything that it watches.
func (d *daemon) checkSynced(ctx context.Context) error {
	_, slavesErr := d.pool.CachedSlaves()
	_, podsErr := d.selfService.Describe(ctx)
	if !d.quota.HasSynced() {
		return errors.New("the GPUAttachments have not been listed")
	}
	return errors.Join(slavesErr, podsErr)
}
