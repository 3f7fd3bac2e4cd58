package reconcile

import (
	"errors"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Holders returns the processes that hold the attachments' GPUs. It changes nothing.
func (o Observer) Holders(list ledger.Attachments) (holders []api.Process, err error) {
	for _, t := range list.Targets() {
		if ref, known := o.ref(t); known {
			o.devices.Prefetch(ref) // a revocation usually follows
		}
		// The driver can take seconds or hang, and it usually only adds detail to what /proc shows. ClearHolders asks it in any case.
		found, err := o.search(list.Of(t), nil)
		if err != nil || len(found.holders) > 0 {
			found, err = o.search(list.Of(t), o.driverPIDs(list.Of(t)))
		}
		if err != nil {
			return nil, err
		}
		holders = append(holders, found.holders...)
	}
	return holders, nil
}

// HoldersOf returns the processes among holders that hold one of the attachments' GPUs.
func HoldersOf(holders []api.Process, list ...ledger.Attachment) []api.Process {
	uuids := ledger.Attachments(list).UUIDs()
	return filter(holders, func(h api.Process) bool { return slices.Contains(uuids, h.GPU) })
}

// CanSignal reports whether [Processes.Signal] reaches a holder.
func CanSignal(h api.Process) bool { return !h.Foreign && !h.Unconfirmed }

// searchResult has the holders of one container's GPUs, and what was searched for.
type searchResult struct {
	holders  []api.Process
	warnings []api.Warning
	ref      container.Ref
	queries  []container.GPUQuery
}

// allConfirmed reports whether every GPU has a confirmed holder.
func (s searchResult) allConfirmed() bool {
	return !slices.ContainsFunc(s.queries, func(q container.GPUQuery) bool {
		return !slices.ContainsFunc(s.holders, func(h api.Process) bool { return h.GPU == q.UUID && !h.Unconfirmed })
	})
}

// search finds the holders of some GPUs of one container. computing is the driver's list of processes, or nil.
func (o Observer) search(list ledger.Attachments, computing map[string][]int) (found searchResult, err error) {
	if found, err = o.planSearch(list); err == nil && len(found.queries) > 0 {
		found.queries = withComputing(found.queries, computing)
		found.holders, err = o.processes.Holders(found.ref, found.queries)
	}
	return found, err
}

// planSearch says what to look for. It leaves out GPUs that the container can open without our grant, whose holders are not our concern.
func (o Observer) planSearch(list ledger.Attachments) (plan searchResult, err error) {
	state, t := o.ledger.View(), list[0].Target
	grant, known := state.GrantTo(t)
	if !known {
		return plan, nil
	}
	plan.ref = container.Ref(grant.Container)
	staying := state.Attachments.Of(t).In(ledger.Granting, ledger.Attached).Except(list.Has)
	for _, replicas := range list.GroupBy(func(a ledger.Attachment) string { return a.GPU.UUID }) {
		gpu := replicas[0].GPU
		// A process that has only the parent of a MIG device open may be using a sibling, even one that has lost its slave pod.
		// Nor may a forced detach kill the holders of a sibling that is being revoked without force.
		shared := state.Attachments.Of(t).Where(func(b ledger.Attachment) bool {
			sibling := b.GPU.UUID != gpu.UUID
			spared := b.Phase == ledger.Revoking && b.Revocation.OnBusy != ledger.Kill && replicas[0].Revocation.OnBusy == ledger.Kill
			return staying.Has(b) && (sibling || b.IsReserved()) || sibling && spared
		}).GPUFiles()
		files, err := o.enforced(grant, subtract(gpu.Files, shared))
		switch {
		case err != nil:
			return plan, err
		case len(files) > 0:
			query := container.GPUQuery{UUID: gpu.UUID, Files: files}
			// The control files count only if they serve no other GPU: no attachment stays, and the container has none of them without us.
			if len(staying) == 0 {
				if control, err := o.enforced(grant, gpu.Control); err != nil {
					return plan, err
				} else if len(control) == len(gpu.Control) {
					query.Control = control
				}
			}
			plan.queries = append(plan.queries, query)
		case len(subtract(gpu.Files, shared)) > 0:
			plan.warnings = append(plan.warnings, notEnforced(t, gpu.UUID))
		}
	}
	return plan, nil
}

// enforced returns the device files that the container can open only by our grant.
func (o Observer) enforced(grant ledger.Grant, files []device.File) ([]device.File, error) {
	if len(subtract(files, grant.Rules())) == 0 {
		return files, nil
	}
	allowed, err := o.devices.Allowed(container.Ref(grant.Container), files)
	// A device filter that cannot be read must not hold up a detach. Counting every holder keeps the GPU reserved while it is in use.
	if errors.Is(err, api.ErrUnsupported) {
		return files, nil
	} else if err != nil {
		return nil, err
	}
	// A device that was granted during the call is in the ledger by now.
	latest, _ := o.ledger.View().GrantTo(grant.Target)
	return filter(files, func(f device.File) bool {
		return grant.Allows(f) || latest.Allows(f) || !allowed[slices.Index(files, f)]
	}), nil
}

func notEnforced(t target.Target, gpu string) api.Warning {
	return warning(api.WarnNotEnforced, "%v can open %s whether or not it is attached, as a privileged container can: only the reservation changes", t, gpu)
}

// driverPIDs returns the driver's list of processes. A broken driver is no error, since it must not keep an unused GPU reserved.
func (o Observer) driverPIDs(list ledger.Attachments) map[string][]int {
	computing, err := o.driver.Computing(list.UUIDs())
	if err != nil {
		o.log.Debug("looking for holders without the driver's list", "error", err)
	}
	return computing
}

// withComputing adds the driver's list to queries. Where the driver knows a GPU's users, the control files are left out.
func withComputing(queries []container.GPUQuery, computing map[string][]int) []container.GPUQuery {
	queries = slices.Clone(queries)
	for i := range queries {
		if pids, known := computing[queries[i].UUID]; known {
			queries[i].Computing, queries[i].Control = pids, nil
		}
	}
	return queries
}
