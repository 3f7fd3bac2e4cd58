package hotplug

import (
	"errors"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
)

// overLimit is the obstacle of a wish that its namespace has no room for.
type overLimit struct{ error }

func (o overLimit) Unwrap() error { return o.error }

func isOverLimit(err error) bool {
	_, is := errors.AsType[overLimit](err)
	return is
}

// checkLimits fails while n more GPUs would take a wish past what its tenant may have.
func (m *Manager) checkLimits(own waiter, n int) error {
	if !own.annotated {
		return nil
	}
	// A process that we may not end can keep a GPU past its lease. The pod must not collect more that way.
	if slices.ContainsFunc(m.all(), func(a ledger.Attachment) bool {
		return annotated(a) && podOf(a.Target) == podOf(own.target) && a.Phase == ledger.Revoking
	}) {
		return obstacle{error: short("end what holds it", "the pod still holds a GPU that was taken back")}
	}
	if own.limit == 0 {
		return nil
	}
	namespace := own.target.Namespace
	switch had := m.inNamespace(namespace); {
	case had+n > own.limit:
		return obstacle{error: overLimit{short("free one", "namespace %s has %s on this node, and may have %d", namespace, counted(had, "hot-plugged GPU"), own.limit)}}
	case had+m.promisedBefore(own, own.limit-had)+n > own.limit:
		return obstacle{error: overLimit{short("free one", "what namespace %s may still have on this node is kept for its earlier requests", namespace)}}
	}
	return nil
}

// promisedBefore counts the GPUs of the namespace's earlier wishes that wait for its limit alone.
// One that has stopped blocking counts only if there is room for it.
func (m *Manager) promisedBefore(own waiter, room int) (promised int) {
	waiters, _ := m.queue.view()
	for _, w := range waiters {
		if w.Request == own.Request {
			break
		}
		if w.overLimit && w.target.Namespace == own.target.Namespace && (m.uptime() < w.yields || w.Count <= room) {
			promised += w.Count
		}
	}
	return promised
}

// inNamespace counts the GPUs that a namespace's containers can use or still hold.
func (m *Manager) inNamespace(namespace string) int {
	return len(where(m.all(), func(a ledger.Attachment) bool {
		return a.Target.Namespace == namespace && inPhase(ledger.Granting, ledger.Attached, ledger.Revoking)(a)
	}))
}
