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
	offered, err := m.parts.Pool.Offered(ctx)
	if err != nil {
		return nil, err
	}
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
	switch n := len(m.suiting(wants, free)); {
	case n >= len(wants) || wants[0].Phase != ledger.Reserving:
		return free, nil
	case n == len(offered):
		return nil, api.Errorf(api.ErrInsufficient, "asked for %d, but this node has only %d healthy GPUs: ask for fewer", len(wants), n)
	default:
		return nil, api.Errorf(api.ErrInsufficient, "asked for %d, but %d of this node's %d GPUs are free (%s): ask for fewer, or free one",
			len(wants), n, len(offered), m.owners(offered, books))
	}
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
