package console

import (
	"errors"
	"regexp"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// normalisedValue rewrites what the user typed into the form that pflag's own value parses.
type normalisedValue struct {
	pflag.Value
	normalise func(string) (string, error)
}

func (v normalisedValue) Set(text string) error {
	text, err := v.normalise(text)
	if err != nil {
		return err
	}
	return v.Value.Set(text)
}

// NormaliseValues makes every duration, integer and --dry-run flag accept what people type, including flags that are added later.
func NormaliseValues(root *cobra.Command) {
	for _, cmd := range root.Commands() {
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			switch kind := flag.Value.Type(); {
			case kind == "duration":
				flag.Value = normalisedValue{flag.Value, goDuration}
				if flag.DefValue == "0s" {
					flag.DefValue = "0" // For a type that is not its own, pflag would show "0s" as a default.
				}
			case kind == "int" || kind == "int32":
				flag.Value = normalisedValue{flag.Value, decimal}
			case flag.Name == "dry-run":
				flag.Value = normalisedValue{flag.Value, dryRunMode}
			}
		})
	}
}

func goDuration(text string) (string, error) {
	d, err := api.ParseDuration(text)
	if err != nil {
		return "", errors.New("write a duration like 90s, 2h or 1d") // pflag's own message has the value.
	}
	return d.String(), nil
}

var leadingZeros = regexp.MustCompile(`^([+-]?)0+([0-9])`)

// decimal keeps pflag from reading 010 as an octal number.
func decimal(text string) (string, error) { return leadingZeros.ReplaceAllString(text, "$1$2"), nil }

// dryRunMode accepts the values of kubectl's flag. There is only one kind of dry run.
func dryRunMode(text string) (string, error) {
	switch text {
	case "client", "server":
		return "true", nil
	case "none":
		return "false", nil
	}
	return text, nil
}

// OptionalDuration returns nil for a flag that was not given, so that an explicit 0 can be told apart.
func OptionalDuration(cmd *cobra.Command, name string) *api.Duration {
	value, err := cmd.Flags().GetDuration(name)
	if err != nil || !cmd.Flags().Changed(name) {
		return nil
	}
	return new(api.Duration(value))
}
