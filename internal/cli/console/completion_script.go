package console

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// shellSafe matches the completions that are safe to return. Bash expands them, and tenants choose pod names.
var shellSafe = regexp.MustCompile(`^[\w.,/:-]+(\t|$)`)

// Completions returns the choices that start with word and are safe for a shell, in order.
func Completions(choices []string, word string) ([]string, cobra.ShellCompDirective) {
	choices = slices.DeleteFunc(choices, func(choice string) bool { return !strings.HasPrefix(choice, word) || !shellSafe.MatchString(choice) })
	slices.Sort(choices)
	return slices.Compact(choices), cobra.ShellCompDirectiveNoFileComp
}

// CompletionCommand replaces cobra's own command, which ignores -o and succeeds for an unknown shell.
func (c *Console) CompletionCommand(program string) *cobra.Command {
	return &cobra.Command{
		Use:       "completion {bash | zsh | fish}",
		Short:     "Print a completion script for a shell",
		Example:   "  source <(" + program + " completion bash)",
		ValidArgs: []string{"bash", "zsh", "fish"},
		Args:      AtMost(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("name the shell: bash, zsh or fish")
			}
			var script strings.Builder
			var err error
			switch args[0] {
			case "bash":
				err = cmd.Root().GenBashCompletionV2(&script, true)
			case "zsh":
				err = cmd.Root().GenZshCompletion(&script)
			case "fish":
				err = cmd.Root().GenFishCompletion(&script, true)
			default:
				return fmt.Errorf("unknown shell %q: use bash, zsh or fish", args[0])
			}
			if err != nil {
				return api.AsError(err)
			}
			if c.IsStructured() {
				c.PrintValue(map[string]string{"script": script.String()})
			} else {
				c.Out.WriteString(script.String())
			}
			return nil
		},
	}
}
