package console

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// AtMost refuses more than n arguments.
func AtMost(n int) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		if len(args) > n {
			return fmt.Errorf("unexpected argument %q", args[n])
		}
		return nil
	}
}

func noSuchCommand(root *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	if near := root.SuggestionsFor(args[0]); len(near) > 0 {
		return fmt.Errorf("unknown command %q: try %s", args[0], strings.Join(near, " or "))
	}
	return fmt.Errorf("unknown command %q", args[0])
}

// IsPodKind reports whether kubectl takes a word for the resource pods, as in pod/NAME.
func IsPodKind(word string) bool {
	return slices.Contains([]string{"pod", "pods", "po"}, strings.ToLower(word))
}

// CheckFlags refuses an unknown output format, and any flag that was given an empty value.
func (c *Console) CheckFlags(flags *pflag.FlagSet) error {
	if !slices.Contains(Formats(), c.Output) {
		return fmt.Errorf("unknown output format %q: use table, wide, json or yaml", c.Output)
	}
	// A script's unset variable must not select a default, which for a detach is every container.
	var errs []error
	flags.Visit(func(flag *pflag.Flag) {
		if flag.Value.String() == "" {
			errs = append(errs, fmt.Errorf("--%s is empty: give it a value, or leave it out", flag.Name))
		}
	})
	return errors.Join(errs...)
}
