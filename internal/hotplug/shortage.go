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

// freeFor returns how many GPUs are free in the kubelet's books, and fails if too few of them suit wants.
// The scheduler has the last word. Asking first spares it a request that would take some GPUs only to return them.
func (m *Manager) freeFor(ctx context.Context, wants attachments) (int, error) {
	offered, err := m.parts.Pool.Offered(ctx)
	if err != nil {
		return 0, err
	}
	books, err := m.parts.Pool.Allocations(ctx)
	if err != nil {
		return 0, err
	}
	suitable := func() []string {
		return where(unallocated(offered, books), func(id string) bool { return m.suits(wants[0], id) })
	}
	if len(suitable()) < len(wants) {
		books = m.withoutFinished(ctx, books)
	}
	switch n := len(suitable()); {
	case n >= len(wants):
		return len(unallocated(offered, books)), nil
	case wants[0].Phase != ledger.Reserving:
		return 0, api.Errorf(api.ErrInsufficient, "%v is not free to be reserved again", wants)
	case n == len(offered):
		return 0, api.Errorf(api.ErrInsufficient, "asked for %d, but this node has only %d healthy GPUs: ask for fewer", len(wants), n)
	default:
		return 0, api.Errorf(api.ErrInsufficient, "asked for %d, but %d of this node's %d GPUs are free (%s): ask for fewer, or free one",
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
