// Package daemon builds the parts of gpuhotplugd, runs them and stops them.
package daemon

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/gpuhotplug/gpuhotplug/internal/cgroup"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/gpu"
	"github.com/gpuhotplug/gpuhotplug/internal/server"
	"github.com/gpuhotplug/gpuhotplug/internal/version"
)

// Run serves requests until the process gets SIGTERM or SIGINT, and reloads the settings on SIGHUP.
// With --doctor or --thaw it does only that, and returns.
func Run(cfg config.Config) error {
	if os.Geteuid() != 0 {
		return errors.New("the daemon must run as root: start it with `sudo systemctl start gpuhotplugd`")
	}
	cgroups, err := cgroup.Detect(filepath.Join(filepath.Dir(cfg.Socket), "frozen"))
	if err != nil {
		return err
	}
	if cfg.Doctor {
		return runDoctor(cfg, cgroups)
	}
	if cfg.Thaw {
		return thaw(cfg, cgroups)
	}
	live, log := reloadOnSIGHUP(cfg)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	return serve(ctx, live, cgroups, log)
}

func newEnvironment(live *config.Live, cgroups cgroup.Hierarchy, log *slog.Logger) environment {
	cfg := live.Get()
	return environment{config: live, cgroups: cgroups, follower: findKubelet(cfg), driver: gpu.New("/", cfg.NVMLLibrary), log: log}
}

func serve(ctx context.Context, live *config.Live, cgroups cgroup.Hierarchy, log *slog.Logger) error {
	cfg := live.Get() // only for the keys that a reload does not change
	limitThreads()
	explainReadOnly(filepath.Dir(cfg.Socket), log)
	explainReadOnly(cfg.StateDir, log)
	// This comes first, because the socket's lock keeps a second daemon from touching anything.
	listener, err := listen(ctx, cfg.Socket, log)
	if listener == nil {
		return err
	}
	defer listener.Close()
	env := newEnvironment(live, cgroups, log)
	go env.driver.Run(ctx) // not waited for, since a driver that hangs must not hold up a stop
	var svc service
	svc.observers = newObservers(env, &svc)
	next := func() (*node, error) {
		n, err := newNode(env, svc.observers)
		if err != nil {
			return nil, err
		}
		if err := cgroups.Thaw(); err != nil {
			log.Error("a container may still be frozen", "error", err)
		}
		n.start()
		return n, nil
	}
	if svc.node, err = next(); err != nil {
		return err
	}
	// Requests in flight need the watch of slave pods, so the node outlives the server.
	defer func() { svc.node.stop() }()

	log.Info("serving", "version", version.String(), "socket", cfg.Socket, "cgroups", cgroups.String())
	if err := notifyReady(); err != nil {
		return err
	}
	running, ctx := errgroup.WithContext(ctx)
	checked := make(chan struct{}, 1)
	running.Go(func() error { svc.reportToSystemd(ctx, checked, log); return nil })
	running.Go(func() error { return svc.followKubelet(ctx, env.follower, next, checked, log) })
	running.Go(func() error { svc.observers.run(ctx, live, log); return nil })
	running.Go(func() error {
		return server.Serve(ctx, listener, &svc, log, server.CountWith(svc.observers.metrics.Operation))
	})
	err = running.Wait()
	log.Info("stopping; attached GPUs stay attached, and their slave pods keep them reserved", "attachments", len(svc.node.ledger.View().Attachments))
	return err
}
