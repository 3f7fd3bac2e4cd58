package reconcile

import (
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// advise returns the warnings for the user of GPUs that have just been attached.
func (r *Reconciler) advise(ref container.Ref, attached ledger.Attachments) []api.Warning {
	t := attached[0].Target
	grant, _ := r.deps.Ledger.View().GrantTo(t)
	warnings := union(r.deps.Devices.Warnings(ref), r.deps.Files.Advice(ref, r.attachments(t).In(ledger.Attached).UUIDs()))
	add := func(w api.Warning) { warnings = union(warnings, []api.Warning{w}) }
	for _, a := range attached {
		if files, err := r.Observer.enforced(grant, a.GPU.Files); err != nil {
			r.deps.Log.Warn("cannot tell whether an attachment is enforced", "error", err)
		} else if len(files) == 0 {
			add(notEnforced(t, a.GPU.UUID))
		}
		if !slices.ContainsFunc(a.GPU.Control, func(f device.File) bool { return f.Path == "/dev/nvidia-uvm" }) {
			add(warning(api.WarnNoUVM, "the node has no nvidia-uvm device, which CUDA needs: run `modprobe nvidia-uvm`, and the container gets it within 15 s"))
		}
		if a.Terms.IdlePolicy == api.IdleCompute && a.GPU.IsMIG() {
			add(warning(api.WarnNeverIdle, "the driver has no utilisation for a MIG device, so it never counts as idle: use the idle policy unheld, or a ttl"))
		}
	}
	return warnings
}

// reportMissingDriverFiles records an Event for a restarted container that got no driver files, since no caller is there to be warned.
func (r *Reconciler) reportMissingDriverFiles(t target.Target, ref container.Ref) {
	for _, w := range r.deps.Files.Advice(ref, nil) {
		if w.Code == api.WarnNoDriverFiles {
			r.deps.Events.Warning(t, "GPUDriverFilesMissing", "%s", w.Message)
		}
	}
}
