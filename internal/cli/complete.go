package cli

import (
	"context"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
)

// completionTimeout keeps a stuck daemon from freezing the shell.
const completionTimeout = 2 * time.Second

// addCompletion derives completion from the word POD in a command's usage and from the names of its flags,
// so a new command needs no completion code.
func (a *app) addCompletion(root *cobra.Command) {
	completers := map[string]cobra.CompletionFunc{
		"namespace":      a.completer(commandLine.namespaces),
		"container":      a.completer(func(l commandLine) []string { return l.containers(l.podCount() - 1) }),
		"from-container": a.completer(func(l commandLine) []string { return l.containers(0) }),
		"gpu":            a.completer(commandLine.gpus),
		"id":             a.completer(commandLine.ids),
		"idle-policy":    oneOf(string(api.IdleUnheld), string(api.IdleCompute)),
		"output":         oneOf(console.Formats()...),
	}
	for _, cmd := range append([]*cobra.Command{root}, root.Commands()...) {
		if cmd != root && cmd.ValidArgs == nil {
			cmd.ValidArgsFunction = a.completer(commandLine.pods)
		}
		register := func(flag *pflag.Flag) {
			complete, known := completers[flag.Name]
			if kind, _ := pflag.UnquoteUsage(flag); kind == "file" || kind == "path" {
				return
			} else if !known {
				complete = cobra.NoFileCompletions
			}
			_ = cmd.RegisterFlagCompletionFunc(flag.Name, complete) // It fails only if the flag is already registered.
		}
		cmd.Flags().VisitAll(register)
		cmd.PersistentFlags().VisitAll(register)
	}
}

func oneOf(words ...string) cobra.CompletionFunc {
	return cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp)
}

// completer returns no completions and prints no error when the daemon does not respond.
func (a *app) completer(complete func(commandLine) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, word string) ([]string, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(api.WithProgress(cmd.Context(), nil), completionTimeout)
		defer cancel()
		return console.Completions(complete(commandLine{ctx, a.client(), cmd, args, word}), word)
	}
}
