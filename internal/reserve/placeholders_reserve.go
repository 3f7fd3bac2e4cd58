package reserve

import (
	"context"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
)

const (
	// bindTimeout is how long a request waits for a pending placeholder to get a free GPU, before it creates its own slave pod.
	// A placeholder with a claim gets claimLag more.
	bindTimeout = time.Second
	// preparePoll is the time between two questions to the kubelet about a placeholder whose claim is being prepared.
	preparePoll = 30 * time.Millisecond
)

// Reserve takes over placeholders, and creates slave pods for the wants that are left.
func (p *Placeholders) Reserve(ctx context.Context, req Request) (Result, error) {
	// If there are enough other GPUs, a gang gets one slave pod, for which the device plugin chooses linked GPUs.
	if n := len(p.Names()); n == 0 || req.Spec.Gang != "" && !req.Selective && len(req.Free) >= n+len(req.Wants) {
		return reserverFor(p.Pool, req).Reserve(ctx, req)
	}
	result, free, err := p.take(ctx, req)
	rest := req
	rest.Free, rest.Wants = free, nil
	var unmet []int
	for i, d := range result.Devices {
		if d == (ReservedDevice{}) {
			unmet, rest.Wants = append(unmet, i), append(rest.Wants, req.Wants[i])
		}
	}
	if err != nil || len(unmet) == 0 {
		return result, err
	}
	created, err := reserverFor(p.Pool, req).Reserve(ctx, rest)
	for i, d := range created.Devices {
		result.Devices[unmet[i]] = d
	}
	result.Slaves = append(result.Slaves, created.Slaves...)
	return result, err
}

// CheckRoom is [Reserver.CheckRoom], unless a placeholder has already got room.
func (p *Placeholders) CheckRoom(ctx context.Context, req Request) error {
	if slices.ContainsFunc(p.List(), func(s Slave) bool { return s.Admitted }) {
		return nil
	}
	return reserverFor(p.Pool, req).CheckRoom(ctx, req)
}

// DryRun is [Reserver.DryRun].
func (p *Placeholders) DryRun(ctx context.Context, req Request) error {
	return reserverFor(p.Pool, req).DryRun(ctx, req)
}

// take relabels placeholders for a request. free is what a new slave pod can get afterwards.
func (p *Placeholders) take(ctx context.Context, req Request) (result Result, free []string, _ error) {
	result.Devices, free = make([]ReservedDevice, len(req.Wants)), slices.Clone(req.Free)
	unlock, err := p.lock.Lock(ctx, struct{}{})
	if err != nil {
		return result, nil, err
	}
	defer unlock()
	timeout := time.After(bindTimeout)
	if p.Pool.DeviceClass(req.Spec) != "" {
		timeout = time.After(bindTimeout + claimLag)
	}
	for pending := true; ; {
		changed, list := p.Pool.Changed(), p.List()
		allocations, err := p.Pool.Allocations(ctx)
		if err != nil {
			return result, nil, err
		}
		var others []Slave
		for _, s := range list {
			held := Reservation{Slave: s.Name, DeviceIDs: allocations.Of(s.Name)}
			next := assign(req, result.Devices, held)
			if !s.Admitted || !p.canServe(s, req.Spec) || slices.Equal(next, result.Devices) || !slices.Contains(free, held.DeviceIDs[0]) {
				others = append(others, s)
				continue
			}
			result.Slaves, free = append(result.Slaves, s.Name), withoutIDs(free, held.DeviceIDs)
			if err := p.relabel(ctx, s.Name, req.Spec); err != nil {
				return result, nil, err
			}
			result.Devices = next
		}
		if !slices.Contains(result.Devices, ReservedDevice{}) {
			return result, free, nil
		}
		var poll <-chan time.Time
		if slices.ContainsFunc(others, func(s Slave) bool {
			return s.Admitted && s.DeviceClass != "" && len(allocations.Of(s.Name)) == 0 && p.canServe(s, req.Spec)
		}) {
			poll = time.After(preparePoll)
		}
		if !pending || poll == nil && !slices.ContainsFunc(others, func(s Slave) bool { return !s.Admitted && p.canServe(s, req.Spec) }) {
			inTheWay, free := placeholdersInTheWay(req, result.Devices, free, others, allocations)
			return result, free, p.release(ctx, inTheWay)
		}
		select {
		case <-changed:
		case <-poll:
		case <-timeout:
			pending = false
		case <-ctx.Done():
			return result, nil, api.Errorf(api.ErrUnavailable, "a slave pod was not admitted in time: check the scheduler and the kubelet, then retry")
		}
	}
}

// placeholdersInTheWay returns the placeholders that would keep a request's own slave pods from the GPUs, and what is free without them.
func placeholdersInTheWay(req Request, devices []ReservedDevice, free []string, others []Slave, allocations Allocations) (inTheWay []Slave, _ []string) {
	for _, s := range others {
		held := allocations.Of(s.Name)
		if len(held) == 0 || slices.Contains(free, held[0]) && len(unmetWants(req, devices, held)) > 0 {
			inTheWay = append(inTheWay, s)
		} else {
			free = withoutIDs(free, held)
		}
	}
	return inTheWay, free
}

func withoutIDs(ids, drop []string) []string {
	return slices.DeleteFunc(slices.Clone(ids), func(id string) bool { return slices.Contains(drop, id) })
}
