package cli

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// completionTimeout keeps a stuck daemon from freezing the shell.
const completionTimeout = 2 * time.Second

// plainWord is what a shell can be offered. Bash expands what it is given.
var plainWord = regexp.MustCompile(`^[\w.,/:-]+(\t|$)`)

// addCompletion goes by the POD in a command's usage and by the names of its flags, so a new command needs none of its own.
func (a *app) addCompletion(root *cobra.Command) {
	offers := map[string]cobra.CompletionFunc{
		"namespace":      a.completer(typing.namespaces),
		"container":      a.completer(func(t typing) []string { return t.containers(t.podCount() - 1) }),
		"from-container": a.completer(func(t typing) []string { return t.containers(0) }),
		"gpu":            a.completer(typing.gpus),
		"id":             a.completer(typing.ids),
		"idle-policy":    oneOf(string(api.IdleUnheld), string(api.IdleCompute)),
		"output":         oneOf(outputTable, outputJSON),
	}
	for _, cmd := range append([]*cobra.Command{root}, root.Commands()...) {
		if cmd != root && cmd.ValidArgs == nil {
			cmd.ValidArgsFunction = a.completer(typing.pods)
		}
		register := func(flag *pflag.Flag) {
			offer, known := offers[flag.Name]
			if kind, _ := pflag.UnquoteUsage(flag); kind == "file" || kind == "path" {
				return
			} else if !known {
				offer = cobra.NoFileCompletions
			}
			_ = cmd.RegisterFlagCompletionFunc(flag.Name, offer) // fails for a flag that has one
		}
		cmd.Flags().VisitAll(register)
		cmd.PersistentFlags().VisitAll(register)
	}
}

func oneOf(words ...string) cobra.CompletionFunc {
	return cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp)
}

// completer offers nothing, and says nothing, when the daemon does not answer.
func (a *app) completer(offer func(typing) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, word string) ([]string, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(api.WithProgress(cmd.Context(), nil), completionTimeout)
		defer cancel()
		offered := slices.DeleteFunc(offer(typing{ctx, a.client(), cmd, args, word}), func(choice string) bool {
			return !strings.HasPrefix(choice, word) || !plainWord.MatchString(choice)
		})
		slices.Sort(offered)
		return slices.Compact(offered), cobra.ShellCompDirectiveNoFileComp
	}
}
