package hotplug

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// daemon is a manager in a world. It does nothing by itself, so that a test decides when it looks.
type daemon struct {
	*world
	m *Manager
}

func newDaemon(t failer) *daemon {
	d := &daemon{world: newWorld(t)}
	d.restart()
	return d
}

// restart forgets all that is not on disk.
func (d *daemon) restart() {
	d.fault = fault{}
	d.m = New(Parts{
		Ledger: ledger.New(d.stored(), d.save), Cluster: d.world, Runtime: worldRuntime{d.world}, Pool: worldPool{d.world}, Driver: d.world,
		Devices: worldDevices{d.world}, Processes: d.world, Files: d.world, Record: d.record, Uptime: d.uptime, Log: slog.New(slog.DiscardHandler),
	}, fmt.Sprint("boot-", d.boot))
}

// under runs work with a fault waiting, and restarts the daemon if that was a crash. struck is false if work ended first.
func (d *daemon) under(f fault, work func()) (struck, crashed bool) {
	d.fault = f
	defer func() {
		struck = d.fault.kind != f.kind
		d.fault, d.interrupted = fault{}, false
		if r := recover(); r == (crash{}) {
			crashed = true
			d.restart()
		} else if r != nil {
			panic(r)
		}
	}()
	work()
	return struck, crashed
}

// look is one pass over every container, as Run would make.
func (d *daemon) look() {
	ctx := context.Background()
	for _, t := range d.m.targets(ctx) {
		p := d.m.newPass(t)
		p.audit, p.tending = true, true
		if err := p.lockAndConverge(ctx); err != nil {
			d.t.Fatalf("a lock was left held: %v", err)
		}
	}
	d.m.endRebuild(ctx)
	d.m.tidy(ctx)
}

// rest brings every part back, gives the daemon time for grace periods and retries, and checks the result.
func (d *daemon) rest() {
	clear(d.down)
	d.healthySince = time.Now()
	defer func() { d.healthySince = time.Time{} }()
	for _, pause := range []time.Duration{0, 2, 10, 10, 10, 10, 10, 10, 10, 1} {
		time.Sleep(pause * time.Second)
		d.look()
	}
	d.checkAtRest()
}

func (d *daemon) list() []api.Attachment {
	result, err := d.m.List(context.Background(), api.ListRequest{})
	if err != nil {
		d.t.Fatalf("list: %v", err)
	}
	return result.Attachments
}

func (d *daemon) attach(t target.Target, count int, gang bool) []api.Attachment {
	d.t.Helper()
	result, err := d.m.Attach(context.Background(), attachTo(t, count, gang))
	if err != nil {
		d.t.Fatalf("attach: %v", err)
	}
	return result.Attachments
}

func (d *daemon) heard(reason string) bool {
	return slices.ContainsFunc(d.events, func(e target.Event) bool { return e.Reason == reason })
}

func attachTo(t target.Target, count int, gang bool) api.AttachRequest {
	return api.AttachRequest{Namespace: t.Namespace, Pod: t.Pod, Container: t.Container, Count: &count, Gang: gang}
}
