package reconcile

import (
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
)

// This file samples whether GPUs are in use. Unlike a search for holders, that never freezes a pod, and may miss a process.

// IsHeld samples whether a process holds one of a container's GPUs. It is cheap enough to poll, and false is only a hint.
func (o Observer) IsHeld(list ledger.Attachments) (bool, error) {
	if len(list) == 0 {
		return false, nil
	}
	ref, known := o.ref(list[0].Target)
	if !known {
		return false, nil
	}
	return o.processes.AnyHolder(ref, sampleQueries(list))
}

// sampleQueries, unlike planSearch, also counts the holders in a container that can open the GPUs without our grant.
func sampleQueries(list ledger.Attachments) (queries []container.GPUQuery) {
	for _, a := range list {
		queries = append(queries, container.GPUQuery{UUID: a.GPU.UUID, Files: a.GPU.Files})
	}
	return queries
}

// peekHolders does not start NVML for a container that is down.
func (o Observer) peekHolders(list ledger.Attachments, queries []container.GPUQuery) ([]api.Process, error) {
	ref, known := o.ref(list[0].Target)
	if !known || len(queries) == 0 {
		return nil, nil
	}
	if running, _ := o.processes.Running(ref); running {
		queries = withComputing(queries, o.driverPIDs(list))
	}
	return o.processes.PeekHolders(ref, queries)
}

// isUsed reports whether the GPUs have been used since a time, as their idle policy defines use.
func (o Observer) isUsed(gang ledger.Attachments, queries []container.GPUQuery, since time.Time) (bool, error) {
	byCompute := gang[0].Terms.IdlePolicy == api.IdleCompute
	running, err := o.isTargetRunning(gang[0].Target)
	if ref, known := o.ref(gang[0].Target); known && err == nil && (!byCompute || !running) {
		// A holder in /proc decides it, without the cost of starting NVML.
		if held, err := o.processes.AnyHolder(ref, queries); held || err != nil {
			return held, err
		}
	}
	if !running {
		return false, err
	}
	for _, uuid := range gang.UUIDs() {
		if activity, err := o.driver.Activity(uuid, since); activity.Busy || byCompute && !activity.Known {
			return true, err
		}
	}
	if !byCompute {
		return false, nil
	}
	return o.computesElsewhere(gang, since)
}

// computesElsewhere reports whether a holder of the idle GPUs may have computed on another GPU since a time.
// Killing it for the idle GPUs would end that work too.
func (o Observer) computesElsewhere(idle ledger.Attachments, since time.Time) (bool, error) {
	held := idle
	if idle[0].IsFromPod() {
		// cuInit opens all of the container's GPUs, and idleness ends an on-demand holder even without a context on the idle ones.
		held = o.ledger.View().Attachments.Of(idle[0].Target).In(ledger.Attached)
	}
	here, err := o.driver.Computing(held.UUIDs())
	pids := slices.Concat(slices.Collect(maps.Values(here))...)
	if err != nil || len(pids) == 0 {
		return false, err
	}
	inventory, err := o.driver.Inventory()
	if err != nil {
		return false, err
	}
	var others []string
	for _, gpu := range inventory {
		if gpu.UUID == "" {
			return true, nil // it does not answer the driver
		}
		others = append(others, gpu.UUID)
	}
	others = subtract(others, idle.UUIDs())
	contexts, err := o.driver.Computing(others)
	isHolder := func(pid int) bool { return slices.Contains(pids, pid) }
	for _, uuid := range filter(others, func(uuid string) bool { return slices.ContainsFunc(contexts[uuid], isHolder) }) {
		activity, failure := o.driver.Activity(uuid, since)
		if !activity.Known || activity.Busy && (len(activity.PIDs) == 0 || slices.ContainsFunc(activity.PIDs, isHolder)) {
			return true, errors.Join(err, failure)
		}
	}
	return false, err
}
