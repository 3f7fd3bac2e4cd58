package reserve

import (
	"context"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
)

// DRA reserves the GPUs of a node that uses NVIDIA's DRA driver. Each slave pod has a ResourceClaim.
type DRA struct{ Slaves SlaveCreator }

// Reserve creates the slave pods in one round, since a claim can name the devices that would do.
func (d DRA) Reserve(ctx context.Context, req Request) (Result, error) {
	result := Result{Devices: make([]ReservedDevice, len(req.Wants))}
	if selections := selectionsFor(req); len(selections) > 0 {
		async.ReportProgress(ctx, "waiting for the scheduler and the DRA driver to prepare "+advice.CountOf(len(selections), "claim"))
		created, err := d.Slaves.CreateClaimingSlaves(ctx, req.Spec, selections, req.Confirm)
		for _, r := range created {
			result.Slaves, result.Devices = append(result.Slaves, r.Slave), assign(req, result.Devices, r)
		}
		if err != nil {
			return result, err
		}
	}
	if slices.Contains(result.Devices, ReservedDevice{}) {
		return result, api.Errorf(api.ErrUnavailable, "the scheduler has not allocated every GPU that is needed: retry")
	}
	return result, nil
}

// CheckRoom implements [Reserver].
func (d DRA) CheckRoom(ctx context.Context, req Request) error {
	if req.Spec.Gang != "" {
		return d.Slaves.CheckRoom(ctx, req.Spec, 1, len(req.Wants))
	}
	return d.Slaves.CheckRoom(ctx, req.Spec, len(req.Wants), 1)
}

// DryRun implements [Reserver].
func (d DRA) DryRun(ctx context.Context, req Request) error { return d.Slaves.DryRun(ctx, req.Spec, 1) }

// selectionsFor returns a selection for each want that a free device could satisfy, or a single one for all of a gang's.
// The scheduler allocates a claim completely or not at all, so a partial request has separate selections even for a gang.
func selectionsFor(req Request) (selections []Selection) {
	unmet := unmetWants(req, make([]ReservedDevice, len(req.Wants)), req.Free)
	groups := slices.Chunk(unmet, 1)
	if req.Spec.Gang != "" && !req.Partial {
		groups = slices.Chunk(unmet, max(1, len(unmet)))
	}
	for group := range groups {
		among := slices.DeleteFunc(slices.Clone(req.Free), func(id string) bool {
			return !slices.ContainsFunc(group, func(want int) bool { return req.Wants[want](id) })
		})
		selections = append(selections, Selection{Count: len(group), Among: among})
	}
	return selections
}
