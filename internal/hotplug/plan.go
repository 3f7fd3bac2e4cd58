package hotplug

import (
	"context"
	"slices"
	"strings"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/device"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

// plan returns the attachments that a request asks for, and a pass over their container. It changes nothing.
// With an error there is a pass only if the container was found.
func (m *Manager) plan(ctx context.Context, req api.AttachRequest) (*pass, attachments, error) {
	t, pod, err := m.resolve(ctx, req)
	if err != nil {
		return nil, nil, err
	}
	p := m.newPass(t)
	p.pod = &pod
	offered, err := m.offered(ctx)
	if err != nil {
		return p, nil, err
	}
	var gpus []device.GPU
	if req.GPUs == nil {
		gpus = make([]device.GPU, *req.Count)
	} else if gpus, offered, err = m.named(req.GPUs, offered); err != nil {
		return p, nil, err
	}
	template := ledger.Attachment{Phase: ledger.Reserving, Node: pod.Node, Target: t}
	if template.Resource, err = chooseResource(req.Resource, offered); err != nil {
		return p, nil, err
	}
	if req.Gang {
		template.Gang = newID()
	}
	var wants attachments
	for _, template.GPU = range gpus {
		wants = append(wants, template)
	}
	return p, wants, nil
}

// named returns the whole GPUs that selectors mean, and what the device plugin offers them as.
func (m *Manager) named(selectors []string, offered []reserve.Device) (gpus []device.GPU, as []reserve.Device, err error) {
	inventory, err := m.parts.Driver.Inventory()
	if err != nil {
		return nil, nil, err
	}
	for _, text := range selectors {
		matches, err := device.ParseSelector(text)
		if err != nil {
			return nil, nil, err
		}
		fitting := where(inventory, func(g device.GPU) bool { return matches(g.GPU) })
		if len(fitting) == 0 {
			return nil, nil, api.Errorf(api.ErrNotFound, "this node has no GPU %q that answers the driver: see `gpuhotplugctl gpus`", text)
		}
		gpu := fitting[0]
		devices := where(offered, func(d reserve.Device) bool { return gpu.Is(d.ID) })
		switch {
		case gpu.IsMIG() || slices.ContainsFunc(idsOf(devices), device.IsReplica):
			return nil, nil, api.Errorf(api.ErrUnsupported, "GPU %q is split or shared, and only a whole GPU can be chosen: ask by count and resource", text)
		case len(fitting) > 1:
			return nil, nil, invalid("%q fits several GPUs: give more of the UUID", text)
		case len(devices) == 0 || len(gpu.Nodes) == 0:
			return nil, nil, api.Errorf(api.ErrUnavailable, "GPU %q is not healthy, or the device plugin does not offer it: choose another", text)
		case slices.Contains(as, devices[0]):
			return nil, nil, invalid("GPU %d is named twice: name each once", gpu.Index)
		}
		gpus, as = append(gpus, gpu), append(as, devices[0])
	}
	if slices.ContainsFunc(as, func(d reserve.Device) bool { return d.Resource != as[0].Resource }) {
		return nil, nil, invalid("the GPUs are offered under different resource names: attach them one by one")
	}
	return gpus, as, nil
}

func chooseResource(asked string, offered []reserve.Device) (string, error) {
	var names []string
	for _, d := range offered {
		names = union(names, []string{d.Resource})
	}
	switch {
	case len(names) == 0:
		return "", api.Errorf(api.ErrUnavailable, "no GPU answers the driver: check nvidia-smi and dmesg on the node")
	case slices.Contains(names, asked):
		return asked, nil
	case asked != "":
		return "", invalid("resource %.80q is not on offer: choose one of %s", asked, strings.Join(names, ", "))
	case len(names) > 1:
		return "", invalid("this node offers several resources (%s): choose one with --resource, or with \"resource\" on the socket", strings.Join(names, ", "))
	}
	return names[0], nil
}

// rehearse is an attach that stops short of the ledger and the scheduler.
func (m *Manager) rehearse(ctx context.Context, req api.AttachRequest) (api.Result, error) {
	p, wants, err := m.plan(ctx, req)
	if err != nil {
		return api.Result{}, err
	}
	h, gpusEach := &hand{pass: p, fresh: true}, 1
	if req.Gang && req.GPUs == nil {
		gpusEach = len(wants)
	}
	for _, check := range []func() error{
		func() error { return p.rehearseContainer(ctx) },
		func() (err error) { h.inventory, err = m.parts.Driver.Inventory(); return err },
		func() error { _, err := h.survey(ctx, wants); return err },
		func() error { return m.parts.Pool.Rehearse(ctx, claimFor(wants[0], *p.pod), gpusEach) },
	} {
		if err := check(); err != nil {
			return api.Result{}, err
		}
	}
	result := api.Result{Warnings: p.warnings}
	for _, a := range wants {
		planned := describe(a)
		planned.State = api.StatePlanned
		result.Attachments = append(result.Attachments, planned)
	}
	return result, nil
}

func (p *pass) rehearseContainer(ctx context.Context) error {
	c, running, err := p.parts.Runtime.Running(ctx, p.target)
	if !running {
		return p.notRunning(err)
	}
	ref, err := p.parts.Processes.Locate(c.ID, c.PID)
	if err != nil {
		return err
	}
	if p.warnings = p.parts.Devices.Warnings(ref); c.Privileged {
		p.warnNotEnforced("every GPU")
	}
	_, _, err = p.inspect(&ledger.Grant{Container: ledger.Container(ref)}, nil)
	return err
}
