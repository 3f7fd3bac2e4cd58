package config

import (
	"fmt"
	"io"
	"testing"

	"github.com/spf13/pflag"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestReleased(t *testing.T) {
	var facts []string
	c := defaults()
	for _, s := range c.settings() {
		facts = append(facts, fmt.Sprintf("key %s, default %q", s.key, s.value))
	}
	c.flags(io.Discard, DefaultFile).VisitAll(func(flag *pflag.Flag) {
		facts = append(facts, fmt.Sprintf("gpuhotplugd --%s %s, default %q", flag.Name, flag.Value.Type(), flag.DefValue))
	})
	testenv.Released(t, facts)
}
