package hotplug

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/quota"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// The world as the scheduler's queue and the namespaces' quota.

func (w *world) newSlave(spec reserve.Spec, gpus int) *slave {
	s := &slave{Slave: reserve.Slave{
		Name: fmt.Sprintf("slave-%04d", w.next()), Node: nodeName, Target: spec.Target, Gang: spec.Gang, Terms: spec.Terms, Resource: spec.Resource,
		Created: time.Now(), GPUs: gpus, Grace: spec.Grace + 30*time.Second, PriorityClass: kube.PriorityClass,
	}}
	if spec.Priority.FromTarget {
		s.PriorityClass = spec.Priority.Class
	}
	w.slaves[s.Name] = s
	return s
}

func (w *world) Settings() string { return "" }

func (w *world) CreatePlaceholder(ctx context.Context, spec reserve.Spec) (name string, err error) {
	if class := w.DeviceClass(spec); class != "" {
		w.mu.Lock()
		w.placeholderCreates++
		among := uuids(where(w.gpus, func(g device.GPU) bool { return w.resourceOf(g) == spec.Resource }))
		w.mu.Unlock()
		return w.createClaimingSlave(ctx, spec, class, reserve.Selection{Count: 1, Among: among})
	}
	err = w.callWithin(ctx, apiServer, func() error {
		if w.cordoned {
			return api.Errorf(api.ErrDenied, "the node is cordoned")
		}
		s := w.newSlave(spec, 1)
		s.Placeholder, name = true, s.Name
		w.placeholderCreates++
		w.announce()
		return nil
	})
	return name, err
}

// bindPlaceholders gives free GPUs to pending placeholders, newest first: the scheduler does not keep the order of our queue.
func (w *world) bindPlaceholders() {
	for _, s := range slices.Backward(w.placeholders()) {
		if free := w.free(); !s.Admitted && s.IsLive() && s.DeviceClass == "" && len(free) > 0 && !w.noRoom {
			s.Admitted, s.gpus = true, free[:1]
		}
	}
}

func (w *world) placeholders() []*slave {
	return where(w.slaveList(), func(s *slave) bool { return s.Placeholder })
}

// worldQuota caps each namespace at w.quota GPUs, unless that is 0.
type worldQuota struct{ *world }

func (w worldQuota) Acquire(_ context.Context, req quota.Request) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.acquired, req.ID)
	err := w.checkQuota(req)
	if err == nil {
		w.acquired[req.ID] = req
	}
	return err
}

func (w worldQuota) Release(id string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.acquired, id)
}

func (w worldQuota) DryRun(_ context.Context, namespace string, count int) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.checkQuota(quota.Request{Target: target.Target{Namespace: namespace}, Count: count})
}

func (w *world) checkQuota(req quota.Request) error {
	used := len(w.ledger.View().Attachments.Where(func(a ledger.Attachment) bool {
		return a.Target.Namespace == req.Target.Namespace && a.OwnsGPU() && w.acquired[a.Request].Count == 0
	}))
	for _, other := range w.acquired {
		if other.Target.Namespace == req.Target.Namespace {
			used += other.Count
		}
	}
	if w.quota != 0 && used+req.Count > w.quota {
		return &quota.Exceeded{Reason: "ResourceQuota gpus is full", Advice: "free one"}
	}
	return nil
}
