package hotplug

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

// freeFor returns the GPUs that are free in the kubelet's books, and fails if they are too few for an attach.
// The scheduler has the last word. Asking first spares it a request that would take some GPUs only to return them.
func (m *Manager) freeFor(ctx context.Context, wants attachments) ([]string, error) {
	devices, err := m.offered(ctx)
	if err != nil {
		return nil, err
	}
	offered := idsOf(where(devices, func(d reserve.Device) bool { return d.Resource == wants[0].Resource }))
	books, err := m.parts.Pool.Allocations(ctx)
	if err != nil {
		return nil, err
	}
	if len(m.suiting(wants, unallocated(offered, books))) < len(wants) {
		if books, err = m.withoutFinished(ctx, books); err != nil {
			return nil, err
		}
	}
	free := unallocated(offered, books)
	suiting := m.suiting(wants, free)
	switch n := len(suiting); {
	case n >= len(wants) || wants[0].Phase != ledger.Reserving:
		return free, nil
	case wants[0].GPU.UUID != "":
		taken := where(wants, func(a ledger.Attachment) bool { return !slices.ContainsFunc(suiting, a.GPU.Is) })[0].GPU
		return nil, api.Errorf(api.ErrInsufficient, "GPU %d (%s) is not free (%s): choose another, or free it", taken.Index, taken.UUID, m.owners(where(offered, taken.Is), books))
	case n == len(offered):
		return nil, api.Errorf(api.ErrInsufficient, "asked for %d, but this node has only %d healthy GPUs: ask for fewer", len(wants), n)
	default:
		return nil, api.Errorf(api.ErrInsufficient, "asked for %d, but %d of this node's %d GPUs are free (%s): ask for fewer, or free one",
			len(wants), n, len(offered), m.owners(offered, books))
	}
}

// offered returns what the device plugin offers. For a kubelet that is too old to tell, that is taken to be every GPU.
func (m *Manager) offered(ctx context.Context) ([]reserve.Device, error) {
	devices, err := m.parts.Pool.Offered(ctx)
	if devices != nil || err != nil {
		return devices, err
	}
	inventory, err := m.parts.Driver.Inventory()
	for _, gpu := range inventory {
		if len(gpu.Nodes) > 0 {
			devices = append(devices, reserve.Device{Resource: reserve.Resource, ID: gpu.UUID})
		}
	}
	return devices, err
}

func idsOf(devices []reserve.Device) (ids []string) {
	for _, d := range devices {
		ids = append(ids, d.ID)
	}
	return ids
}

func unallocated(offered []string, books reserve.Allocations) []string {
	return where(offered, func(id string) bool {
		return !slices.ContainsFunc(books, func(b reserve.Allocation) bool { return b.DeviceID == id })
	})
}

// owners says which pod has how many of the GPUs.
func (m *Manager) owners(ids []string, books reserve.Allocations) string {
	counts := map[string]int{}
	for _, id := range ids {
		for _, h := range m.ownersOf(func(other string) bool { return other == id }, books) {
			how := "has"
			if h.Attachment != "" {
				how = "has hot-plugged"
			}
			counts[h.Namespace+"/"+h.Pod+" "+how]++
		}
	}
	var owners []string
	for owner, count := range counts {
		owners = append(owners, fmt.Sprintf("%s %d", owner, count))
	}
	slices.Sort(owners)
	return strings.Join(owners, ", ")
}
