package hotplug

import (
	"cmp"
	"context"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
)

// List returns attachments from the ledger alone, so it answers whatever else is down.
func (m *Manager) List(_ context.Context, req api.ListRequest) (api.ListResult, error) {
	if err := validateNames(req.Namespace, req.Pod, ""); err != nil {
		return api.ListResult{}, err
	}
	list := m.describeAll(m.attachments().Where(func(a ledger.Attachment) bool {
		return (req.Namespace == "" || req.Namespace == a.Target.Namespace) && (req.Pod == "" || req.Pod == a.Target.Pod)
	}))
	slices.SortStableFunc(list, func(a, b api.Attachment) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod), cmp.Compare(a.Container, b.Container), cmp.Compare(a.GPU.Index, b.GPU.Index))
	})
	return api.ListResult{Attachments: list}, nil
}

// GPUs says who has each of the node's GPUs.
func (m *Manager) GPUs(ctx context.Context) (api.GPUsResult, error) {
	inventory, err := m.deps.Driver.Inventory()
	if err != nil {
		return api.GPUsResult{}, err
	}
	return m.deps.Allocator.Describe(ctx, inventory)
}

// Observe passes all attachments to onChange, now and after every change. onChange must not block or call the manager.
// onWrite gets them after every write of the ledger, and sees each in the state releasing before it is forgotten.
func (m *Manager) Observe(onChange, onWrite func([]api.Attachment)) {
	m.deps.Ledger.Observe(
		func(s ledger.State) { onChange(m.describeAll(s.Attachments)) },
		func(s ledger.State) { onWrite(m.describeAll(s.Attachments)) })
}

// answer describes a request's attachments as they are now. For a late retry they may be detached.
func (m *Manager) answer(list ledger.Attachments, warnings []api.Warning) api.Result {
	result, all := api.Result{Attachments: m.describeAll(list), Warnings: warnings}, m.attachments()
	for i := range list {
		if now := all.Where(list[i : i+1].Has); len(now) > 0 {
			result.Attachments[i] = now[0].Describe(m.deps.Uptime())
		} else {
			result.Attachments[i].State = api.StateDetached
		}
	}
	return result
}

// plan describes the attachments of a dry run.
func (m *Manager) plan(list ledger.Attachments, warnings []api.Warning) api.Result {
	result := api.Result{Attachments: m.describeAll(list), Warnings: warnings}
	for i := range result.Attachments {
		result.Attachments[i].State = api.StatePlanned
	}
	return result
}

func (m *Manager) describeAll(list ledger.Attachments) []api.Attachment {
	described := make([]api.Attachment, len(list))
	for i, a := range list {
		described[i] = a.Describe(m.deps.Uptime())
	}
	return described
}
