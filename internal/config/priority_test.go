package config

import (
	"strings"
	"testing"
)

func TestSlavePodPriorityIsFixedOrTarget(t *testing.T) {
	want := defaults()
	if want.SlavePod.Priority != PriorityFixed {
		t.Errorf("the default is %q", want.SlavePod.Priority)
	}
	wantConfig(t, want, "[slave_pod]\npriority = 'target'", "--slave-pod-priority", "fixed")
	want.SlavePod.Priority = PriorityTarget
	for _, value := range []string{`"target"`, `"Target"`} {
		wantConfig(t, want, "[slave_pod]\npriority = "+value)
	}
	for _, value := range []string{`1000`, `"system-node-critical"`, `""`} {
		if _, err := loadText(t, "[slave_pod]\npriority = "+value); err == nil || !strings.Contains(err.Error(), `use "fixed" or "target"`) {
			t.Errorf("%s: got %v", value, err)
		}
	}
}
