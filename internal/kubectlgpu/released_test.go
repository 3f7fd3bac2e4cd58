package kubectlgpu

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestReleased(t *testing.T) {
	facts := []string{"program " + completionProgram, "warning " + warnWithdrawn}
	root := newApp(nil, nil).rootCommand()
	for _, cmd := range append(root.Commands(), root) {
		facts = append(facts, cmd.CommandPath())
		for _, alias := range cmd.Aliases {
			facts = append(facts, fmt.Sprintf("%s has the alias %s", cmd.CommandPath(), alias))
		}
		cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
			facts = append(facts, fmt.Sprintf("%s --%s %s, default %q", cmd.CommandPath(), flag.Name, flag.Value.Type(), flag.Value))
			if flag.Shorthand != "" {
				facts = append(facts, fmt.Sprintf("%s -%s is --%s", cmd.CommandPath(), flag.Shorthand, flag.Name))
			}
		})
	}
	for _, output := range []any{attachment{}, nodeUsage{}, units{}, explanation{}, finding{}} {
		for field := range reflect.TypeOf(output).Fields() {
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" {
				facts = append(facts, fmt.Sprintf("%s has the field %s", reflect.TypeOf(output).Name(), name))
			}
		}
	}
	for _, f := range explainCases() {
		for _, finding := range f.diagnose() {
			facts = append(facts, "finding "+finding.Code)
		}
	}
	testenv.Released(t, facts)
}
