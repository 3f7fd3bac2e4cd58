package reconcile

import (
	"context"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/devnode"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// This file has the only code that gives access. It releases accessLock while it waits for the disk and the kubelet,
// so that revoke is never held up, and checks the ledger again afterwards.

var errChanged = api.Errorf(api.ErrUnavailable, "a GPU was revoked while it was being granted: retry")

// missingAccess is what a container lacks of some device files.
type missingAccess struct {
	// missing says for each device whether the cgroup rule and the file are missing.
	missing []ledger.GrantedDevice
	// denied are the devices without a rule. unusable are the files to create or to repair.
	denied, unusable []device.File
}

func (r *Reconciler) inspect(ref container.Ref, files []device.File) (g missingAccess, err error) {
	states, err := r.deps.Devices.FileStates(ref, files)
	if err != nil {
		return g, err
	}
	allowed, err := r.deps.Devices.Allowed(ref, files)
	if err != nil {
		return g, err
	}
	for i, file := range files {
		g.missing = append(g.missing, ledger.GrantedDevice{File: file, Rule: !allowed[i], Created: states[i] == devnode.Absent})
		if !allowed[i] {
			g.denied = append(g.denied, file)
		}
		if !states[i].IsUsable() {
			g.unusable = append(g.unusable, file)
		}
	}
	return g, nil
}

// accessResult says what ensureAccess did.
type accessResult struct {
	// changed says that something was missing. newDevices says that the grant did not list it, so that it was no drift.
	changed, newDevices bool
	warnings            []api.Warning
}

// ensureAccess makes sure that a process in the container can open the GPUs. The caller holds grantLock.
func (r *Reconciler) ensureAccess(ctx context.Context, ref container.Ref, list ledger.Attachments, confirmed bool) (result accessResult, err error) {
	t, files := list[0].Target, list.DeviceFiles()
	var g missingAccess
	var grant ledger.Grant
	if err := r.withAccessLock(ctx, t, files, func(current ledger.Grant) (err error) {
		grant = current
		g, err = r.inspect(ref, files)
		return err
	}); err != nil {
		return result, err
	}
	// A rule whose file is missing is given again: a crash may have kept it from the container's child cgroups.
	rules := union(g.denied, filter(g.unusable, grant.Allows))
	result.changed, result.newDevices = len(rules)+len(g.unusable) > 0, !grant.Includes(g.missing)
	// A new run that lacks no device, such as a privileged one, still gets mounts and driver files.
	if result.changed || r.statusOf(t).restarted || list[0].Phase == ledger.Granting {
		if err := r.persistGrant(t, g.missing); err != nil {
			return result, err
		}
	}
	// Checking the driver's files overlaps with the wait for systemd. Any earlier, it would take CPU time from the slave pod's admission.
	if list[0].Phase == ledger.Granting {
		r.deps.Files.StartInject(ref)
	}
	if len(rules) > 0 && !confirmed {
		if err := r.confirmReserved(ctx, list); err != nil {
			return result, err
		}
	}
	// This comes before the device files, which NVIDIA's libraries would otherwise change. Most GPUs work without it.
	if err := r.deps.Devices.MountDriverProc(ref); err != nil {
		r.deps.Log.Warn("cannot mount /proc/driver/nvidia, and will try again", "target", t.String(), "error", err)
		result.warnings = []api.Warning{warning(api.WarnDriverProc, "NVIDIA's libraries may change the container's device files, or not find a MIG device: %v: "+
			"the daemon tries again every 15 s, and `gpuhotplugctl doctor` shows the result", err)}
	}
	if !result.changed {
		return result, nil
	}
	return result, r.withAccessLock(ctx, t, files, func(current ledger.Grant) error {
		if !current.Includes(g.missing) || len(subtract(rules, current.Rules())) > 0 {
			return errChanged
		}
		return r.allow(ref, files, rules, g.unusable)
	})
}

// withAccessLock calls work with accessLock held, if the ledger still calls for the files.
func (r *Reconciler) withAccessLock(ctx context.Context, t target.Target, files []device.File, work func(ledger.Grant) error) error {
	unlock, err := r.locks.Lock(ctx, lockKey{t, accessLock})
	if err != nil {
		return err
	}
	defer unlock()
	r.checkSlaves(t)
	state := r.deps.Ledger.View()
	if len(subtract(files, wantedFiles(state.Attachments.Of(t)))) > 0 {
		return errChanged
	}
	grant, _ := state.GrantTo(t)
	return work(grant)
}

// persistGrant puts the devices, and the reservations with them, on disk before anything is given.
func (r *Reconciler) persistGrant(t target.Target, devices []ledger.GrantedDevice) error {
	if grant, _ := r.deps.Ledger.View().GrantTo(t); grant.Includes(devices) {
		return r.deps.Ledger.Sync()
	}
	return r.deps.Ledger.Commit(func(s *ledger.State) error {
		grant, _ := s.GrantTo(t) // it exists, since the caller holds grantLock
		s.SetGrant(grant.With(devices))
		return nil
	})
}

// confirmReserved asks the kubelet whether the slave pods have the GPUs: there is no access without a reservation.
func (r *Reconciler) confirmReserved(ctx context.Context, list ledger.Attachments) error {
	allocations, err := r.deps.Slaves.Allocations(ctx)
	if err != nil {
		return err
	}
	for _, a := range r.current(list) {
		if !a.IsReserved() {
			return errChanged
		}
		if !slices.Contains(allocations.Of(a.SlavePod), a.DeviceID) {
			return api.Errorf(api.ErrUnavailable, "the kubelet does not list %s for slave pod %s: retry once the kubelet is ready", a.GPU.UUID, a.SlavePod)
		}
	}
	return nil
}

// allow adds the rules and creates the unusable files, and then verifies all files.
func (r *Reconciler) allow(ref container.Ref, files, rules, unusable []device.File) error {
	if len(rules) > 0 {
		if err := r.deps.Devices.Allow(ref, rules); err != nil {
			return err
		}
	}
	if err := r.deps.Devices.MakeFiles(ref, unusable); err != nil {
		return err
	}
	g, err := r.inspect(ref, files)
	if left := append(g.denied, g.unusable...); len(left) > 0 {
		return api.Errorf(api.ErrUnsupported, "%s went away as soon as it was given: stop what changes the container's /dev or cgroup, then retry", left[0].Path)
	}
	return err
}
