package hotplug

import (
	"context"
	"errors"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/allocate"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// ServeAnnotation does what an unforced scale does, once for each count and request ID of a pod's annotations. It waits in the queue
// until ctx ends, or for req.Wait. It counts all of the container's hot-plugged GPUs, but detaches only those that the annotation asked for.
// The result has the attachments that it added, removed or renewed.
func (m *Manager) ServeAnnotation(ctx context.Context, req target.AnnotationRequest) (api.Result, error) {
	pod := req.Target.WholePod()
	unlock, err := m.annotations.Lock(ctx, pod)
	if err != nil {
		return api.Result{}, err
	}
	defer unlock()
	if req.Count == 0 {
		if err := m.recordAnnotation(ledger.AnnotationRequest{Pod: pod}); err != nil {
			return api.Result{}, err
		}
		return m.detachAnnotated(ctx, pod, func(annotated ledger.Attachments) (ledger.Attachments, error) { return annotated, nil })
	}
	record := m.deps.Ledger.View().AnnotationOf(pod)
	changed := record.Count != req.Count || record.RequestID != req.RequestID
	if !changed && record.Request == "" {
		return api.Result{}, nil
	}
	if err := validateNames(pod.Namespace, pod.Pod, req.Target.Container); err != nil {
		return api.Result{}, err
	}
	want, err := m.newRequest(ctx, request{}, api.AttachRequest{
		Namespace: pod.Namespace, Pod: pod.Pod, PodUID: pod.PodUID, Container: req.Target.Container, Resource: req.Resource,
	})
	if err != nil {
		return api.Result{}, err
	}
	req.Terms.Annotated = true
	var renewed ledger.Attachments
	if changed {
		if record, renewed, err = m.acceptAnnotation(ctx, want.Target, req); err != nil {
			return api.Result{}, err
		}
	}
	want.ID, want.Terms, want.Total, want.NamespaceLimit, want.Patience = record.Request, req.Terms, req.Count, req.NamespaceLimit, req.Patience
	if want.Current, want.Forever = req.Current, req.Wait == nil; req.Wait != nil {
		want.Wait = *req.Wait
	}
	want.Missing = func(all ledger.Attachments) int { return min(req.Count-len(counted(all, want.Target, "")), record.Due) }
	served := ledger.AnnotationRequest{Pod: pod, Count: req.Count, RequestID: req.RequestID}
	result, err := m.scaleAnnotated(ctx, want)
	if err != nil {
		// A request with a limited wait is recorded as served, so that it does not get its GPUs after it was reported as failed.
		// A request that only returns GPUs is still retried.
		if req.Wait != nil && record.Due > 0 && ctx.Err() == nil {
			err = errors.Join(err, m.recordAnnotation(served))
		}
		return api.Result{}, err
	}
	result.Attachments = append(result.Attachments, m.answer(m.current(renewed), nil).Attachments...)
	return result, m.recordAnnotation(served)
}

// acceptAnnotation records a changed annotation. A new request ID also renews the GPUs that were attached for the annotation.
func (m *Manager) acceptAnnotation(ctx context.Context, t target.Target, req target.AnnotationRequest) (record ledger.AnnotationRequest, renewed ledger.Attachments, err error) {
	if err := m.finishPendingAttaches(ctx, t); err != nil {
		return record, nil, err
	}
	record = ledger.AnnotationRequest{
		Pod: t.WholePod(), Count: req.Count, RequestID: req.RequestID, Request: ledger.NewID(), Due: max(0, req.Count-len(counted(m.attachments(), t, ""))),
	}
	lease := ledger.NewLease(req.Terms.TTL, m.deps.Uptime())
	err = m.deps.Ledger.Commit(func(s *ledger.State) error {
		if last := s.AnnotationOf(record.Pod); last.Count != 0 && last.RequestID != req.RequestID {
			renewed = s.Attachments.Of(t).In(ledger.Attached).Where(ledger.Attachment.IsAnnotated)
			s.Edit(renewed, func(a *ledger.Attachment) { a.Terms, a.Lease = req.Terms, lease })
		}
		s.SetAnnotation(record)
		return nil
	})
	if err == nil && req.Terms.TTL != 0 {
		m.announceRenewal(renewed, req.Terms.TTL)
	}
	return record, renewed, err
}

func (m *Manager) scaleAnnotated(ctx context.Context, want allocate.Request) (api.Result, error) {
	if result, done := m.resumeAttach(ctx, want.ID); done {
		return result, nil
	}
	// The GPUs that were attached to another container for the annotation go first. Otherwise changing the container would add up GPUs.
	t := want.Target
	detached, err := m.detachAnnotated(ctx, t.WholePod(), func(annotated ledger.Attachments) (ledger.Attachments, error) {
		here := annotated.Of(t).In(ledger.Attached)
		surplus, err := m.surplus(here, min(len(counted(m.attachments(), t, ""))-want.Total, len(here)))
		return append(surplus, annotated.Except(annotated.Of(t).Has)...), err
	})
	if err != nil {
		return api.Result{}, err
	}
	if attached, err := m.attachMissing(ctx, want); err != nil || len(attached.Attachments) > 0 {
		return attached, err
	}
	return detached, nil
}

// detachAnnotated detaches, without force, what pick chooses of the GPUs that were attached for a pod's annotation.
func (m *Manager) detachAnnotated(ctx context.Context, pod target.Target, pick func(ledger.Attachments) (ledger.Attachments, error)) (api.Result, error) {
	return m.detachSurplus(ctx, newInternalRequest(), pod, func() (ledger.Attachments, error) {
		annotated := m.attachments().Where(func(a ledger.Attachment) bool { return a.IsAnnotated() && a.Target.WholePod() == pod })
		if annotated.Any(ledger.Attachment.IsMoveSource) {
			return nil, api.Errorf(api.ErrUnavailable, "one of the pod's GPUs is being moved, and may yet come back")
		}
		return pick(annotated.In(ledger.Granting, ledger.Attached))
	}, nil)
}

// recordAnnotation replaces a pod's record. Removing it comes before a revocation, so that does not wait for the disk.
func (m *Manager) recordAnnotation(record ledger.AnnotationRequest) error {
	set := func(s *ledger.State) error { s.SetAnnotation(record); return nil }
	switch {
	case m.deps.Ledger.View().AnnotationOf(record.Pod) == record:
		return nil
	case record.Count == 0:
		return m.deps.Ledger.TryUpdate(set)
	}
	return m.deps.Ledger.Commit(set)
}

// AnnotatedPods returns the pods that have an annotation request in the ledger, or a GPU that was attached for one.
func (m *Manager) AnnotatedPods() []target.Target {
	state := m.deps.Ledger.View()
	pods := state.Attachments.Where(ledger.Attachment.IsAnnotated).Targets()
	for i, t := range pods {
		pods[i] = t.WholePod()
	}
	for _, record := range state.AnnotationRequests {
		pods = append(pods, record.Pod)
	}
	return target.Sorted(pods)
}
