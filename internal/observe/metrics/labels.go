package metrics

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
)

var invalidInName = regexp.MustCompile(`[^a-zA-Z0-9_]`)

// podLabels maps the chosen pod labels to Prometheus labels. keys[i] has the name names[i].
type podLabels struct{ keys, names []string }

// newPodLabels names the key example.com/team label_example_com_team. The prefix keeps a key such as "job" or "id" from
// clashing with another label. If two keys get the same name, the later one is numbered, so that appending a key renames no series.
func newPodLabels(keys []string) podLabels {
	l := podLabels{keys: keys}
	for _, key := range keys {
		plain := "label_" + invalidInName.ReplaceAllString(key, "_")
		name := plain
		for n := 2; slices.Contains(l.names, name); n++ {
			name = fmt.Sprint(plain, "_", n)
		}
		l.names = append(l.names, name)
	}
	return l
}

// of returns the Prometheus labels of an attachment. It omits empty values, which Prometheus treats as absent labels.
func (l podLabels) of(a api.Attachment) api.Labels {
	values, named := a.Labels.Map(), map[string]string{}
	for i, key := range l.keys {
		if values[key] != "" {
			named[l.names[i]] = values[key]
		}
	}
	return api.NewLabels(named)
}

// overflowed returns the labels of a series that several combinations of values share.
func (l podLabels) overflowed() api.Labels {
	named := map[string]string{}
	for _, name := range l.names {
		named[name] = overflow
	}
	return api.NewLabels(named)
}

// SetPodLabels chooses the keys of the pod labels that series have from now on. The counters of earlier keys stop growing.
func (m *Metrics) SetPodLabels(keys []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.accrue()
	m.usage.labels = newPodLabels(keys)
	for _, a := range m.attachments {
		a.labels = m.usage.labels.of(a.current)
	}
}
