package reconcile

import (
	"log/slog"

	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Observer finds out whether a container runs, and which processes hold or use its GPUs. It changes neither the ledger nor
// a container's access, and takes none of the reconciler's locks.
type Observer struct {
	ledger    interface{ View() ledger.State }
	devices   Devices
	processes Processes
	driver    Driver
	log       *slog.Logger
}

// ref returns the run of the container that the ledger knows.
func (o Observer) ref(t target.Target) (container.Ref, bool) {
	grant, known := o.ledger.View().GrantTo(t)
	return container.Ref(grant.Container), known
}

// IsRunning reports whether a run of a container is still running.
func (o Observer) IsRunning(ref container.Ref) (bool, error) { return o.processes.Running(ref) }

// isTargetRunning reports whether the run of the container that the ledger knows is still running.
func (o Observer) isTargetRunning(t target.Target) (bool, error) {
	if ref, known := o.ref(t); known {
		return o.IsRunning(ref)
	}
	return false, nil
}
