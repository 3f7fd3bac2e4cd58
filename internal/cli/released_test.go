package cli

import (
	"fmt"
	"testing"

	"github.com/spf13/pflag"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestReleased(t *testing.T) {
	t.Setenv("GPUHOTPLUG_SOCKET", "")
	var facts []string
	root := Commands()
	for _, cmd := range append(root.Commands(), root) {
		facts = append(facts, cmd.CommandPath())
		cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
			facts = append(facts, fmt.Sprintf("%s --%s %s, default %q", cmd.CommandPath(), flag.Name, flag.Value.Type(), flag.Value))
			if flag.Shorthand != "" {
				facts = append(facts, fmt.Sprintf("%s -%s is --%s", cmd.CommandPath(), flag.Shorthand, flag.Name))
			}
		})
	}
	for _, kind := range []api.Kind{
		api.ErrInternal, api.ErrInvalid, api.ErrNotFound, api.ErrInsufficient,
		api.ErrBusy, api.ErrUnsupported, api.ErrDenied, api.ErrUnavailable,
	} {
		facts = append(facts, fmt.Sprintf("exit %d is %s", render.ExitStatus(kind), kind))
	}
	testenv.Released(t, facts)
}
