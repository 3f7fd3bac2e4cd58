package hotplug

import (
	"context"

	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

func (w *world) DeviceClass(reserve.Spec) string { return "" }
func (w *world) CanPreempt() bool                { return true }

func (w *world) CreateClaimingSlaves(context.Context, reserve.Spec, []reserve.Selection) ([]reserve.Reservation, error) {
	w.t.Errorf("a claim on a node with the device plugin")
	return nil, nil
}
