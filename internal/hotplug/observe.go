package hotplug

import (
	"errors"
	"sync"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// observer is told of the attachments, one change at a time.
type observer struct {
	mu  sync.Mutex
	see func([]api.Attachment)
}

// Observe calls see with all attachments, now and whenever one may have changed.
// The ledger does not change again before see returns, so see misses no phase, and must not call the manager.
func (m *Manager) Observe(see func([]api.Attachment)) {
	m.observer.mu.Lock()
	m.observer.see = see
	m.observer.mu.Unlock()
	m.parts.Ledger.Watch(m.publish)
}

func (m *Manager) publish() {
	m.observer.mu.Lock()
	defer m.observer.mu.Unlock()
	if m.observer.see == nil {
		return
	}
	var attachments []api.Attachment
	for _, a := range m.all() {
		attachments = append(attachments, m.present(a))
	}
	m.observer.see(attachments)
}

// reportFailure tells the pod's owner why nothing was attached. Self-service does that itself.
func (o *order) reportFailure(cause error) {
	switch p := o.newPass(o.target); {
	case cause == nil || !o.target.Complete() || o.params.DryRun || o.terms.Annotated:
	case errors.Is(cause, api.ErrInsufficient): // its message names other tenants' pods
		p.alarm("GPUAttachFailed", "nothing was attached: this node has too few free GPUs, or no room to reserve them")
	default:
		p.alarm("GPUAttachFailed", "nothing was attached: %v", cause)
	}
}
