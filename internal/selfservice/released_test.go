package selfservice

import (
	"testing"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestReleased(t *testing.T) {
	var facts []string
	for _, key := range []string{gpusKey, containerKey, ttlKey, idleKey, idlePolicyKey, requestIDKey} {
		facts = append(facts, "annotation "+key)
	}
	for _, reason := range []string{reasonRefused, reasonWaiting, reasonFailed, reasonUnchanged, reasonWarning} {
		facts = append(facts, "event "+reason)
	}
	testenv.Released(t, facts)
}
