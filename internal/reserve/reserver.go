package reserve

import (
	"context"
	"slices"
)

// Request asks for one device for each of Wants.
type Request struct {
	Spec Spec
	// Wants has a function for each device, which reports whether a device ID would do.
	Wants []func(id string) bool
	// Free has the IDs of the resource's unallocated devices, including those that would not do.
	Free []string
	// Selective says that some of the free devices would not do. With the device plugin, the request may then hold all of them for a moment.
	Selective bool
	// Partial says that the caller keeps whatever it gets, so each device is to have a slave pod of its own, even in a gang.
	Partial bool
	// Confirm, if set, waits for a check that the caller makes in parallel, such as that of the quota, and returns its result.
	// A [Reserver] calls it before it takes GPUs that would be slow to give back.
	Confirm func() error
}

// Result is what a [Request] got. It is also valid after an error, since some slave pods may exist then, and have their devices.
type Result struct {
	// Devices has an entry for each of the request's Wants. The entry is zero if no device was reserved for it.
	Devices []ReservedDevice
	// Slaves has every slave pod that may have been created. The caller releases those that it does not keep.
	Slaves []string
}

// ReservedDevice is a device and the slave pod that holds it.
type ReservedDevice struct{ Slave, ID string }

// Reserver makes the scheduler account for GPUs. [DevicePlugin] and [DRA] do so on the two kinds of node.
type Reserver interface {
	// Reserve returns promptly when its context ends.
	Reserve(context.Context, Request) (Result, error)
	// CheckRoom fails with api.ErrInsufficient if the scheduler would refuse the request's slave pods. It creates none.
	CheckRoom(context.Context, Request) error
	// DryRun fails if the API server would refuse the request's slave pods. It creates none.
	DryRun(context.Context, Request) error
}

// SlaveCreator creates slave pods. [Pool] implements it.
type SlaveCreator interface {
	ClassChooser
	CreateSlaves(ctx context.Context, spec Spec, pods, gpusEach int) ([]Reservation, error)
	CreateClaimingSlaves(ctx context.Context, spec Spec, selections []Selection, confirm func() error) ([]Reservation, error)
	CheckRoom(ctx context.Context, spec Spec, pods, gpusEach int) error
	DryRun(ctx context.Context, spec Spec, gpus int) error
}

// reserverFor returns the Reserver for the kind of node that this is now.
func reserverFor(slaves SlaveCreator, req Request) Reserver {
	if slaves.DeviceClass(req.Spec) != "" {
		return DRA{Slaves: slaves}
	}
	return DevicePlugin{Slaves: slaves}
}

// unmetWants returns the wants that have no device yet, and that a free device could still satisfy.
func unmetWants(req Request, devices []ReservedDevice, free []string) (unmet []int) {
	for i, accepts := range req.Wants {
		if devices[i] == (ReservedDevice{}) && slices.ContainsFunc(free, accepts) {
			unmet = append(unmet, i)
		}
	}
	return unmet
}

// assign gives the devices of one slave pod to wants that have none, but only if every one of its devices is wanted.
func assign(req Request, devices []ReservedDevice, r Reservation) []ReservedDevice {
	next := slices.Clone(devices)
	for _, id := range r.DeviceIDs {
		unmet := unmetWants(req, next, []string{id})
		if len(unmet) == 0 {
			return devices
		}
		next[unmet[0]] = ReservedDevice{Slave: r.Slave, ID: id}
	}
	return next
}
