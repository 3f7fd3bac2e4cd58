package metrics

import (
	"maps"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/observe/chargeback"
)

const (
	// accountRetention is how long a series outlives its last GPU.
	accountRetention = 24 * time.Hour
	// Namespaces beyond maxNamespaces share one series.
	maxNamespaces = 256
	// Tenants choose the values of their labels, so these limit the combinations in one namespace and on the node.
	// Beyond them, a namespace keeps its own total and loses only the split by label.
	maxLabelSets, maxLabelSetsOnNode = 64, 1024
	// overflow is not a valid namespace or label value, so no tenant can choose it.
	overflow = "_other"
)

// usage is the GPU-seconds up to the time until.
type usage struct {
	until  time.Time
	labels podLabels
	// accounts are by namespace, and then by Prometheus labels.
	accounts map[string]map[api.Labels]*account
}

// account has the counters of one series. idle and busy are the parts of seconds for which the use is known.
type account struct {
	seconds, idle, busy float64
	used                time.Time
}

// accrue adds the time since its last call, and returns the current time. It must be called, with the lock held, before
// every change of the attachments.
func (m *Metrics) accrue() time.Time {
	u, now := &m.usage, time.Now()
	for _, a := range m.attachments {
		if chargeback.IsBilled(a.current) {
			account := u.accountOf(a)
			account.seconds, account.used = account.seconds+now.Sub(u.until).Seconds(), now
		}
	}
	u.until = now
	maps.DeleteFunc(u.accounts, func(_ string, accounts map[api.Labels]*account) bool {
		maps.DeleteFunc(accounts, func(_ api.Labels, a *account) bool { return now.Sub(a.used) > accountRetention })
		return len(accounts) == 0
	})
	return now
}

func (u *usage) accountOf(a *attachment) *account {
	namespace, labels := a.current.Namespace, a.labels
	if u.accounts[namespace] == nil && len(u.accounts) >= maxNamespaces {
		namespace = overflow
	}
	if u.accounts[namespace] == nil {
		u.accounts[namespace] = map[api.Labels]*account{}
	}
	accounts := u.accounts[namespace]
	if accounts[labels] == nil && labels != (api.Labels{}) && (len(accounts) >= maxLabelSets || u.count() >= maxLabelSetsOnNode) {
		labels = u.labels.overflowed()
	}
	if accounts[labels] == nil {
		accounts[labels] = &account{}
	}
	return accounts[labels]
}

func (u *usage) count() (n int) {
	for _, accounts := range u.accounts {
		n += len(accounts)
	}
	return n
}
