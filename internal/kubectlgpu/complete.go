package kubectlgpu

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
)

// completionTimeout keeps a slow cluster from freezing the shell.
const completionTimeout = 3 * time.Second

// addCompletion derives completion from the word POD in a command's usage and from the names of its flags.
func (a *app) addCompletion(root *cobra.Command) {
	completers := map[string]cobra.CompletionFunc{
		"namespace":   completer(a.namespaceNames),
		"container":   completer(a.containerNames),
		"context":     completer(a.contextNames),
		"idle-policy": cobra.FixedCompletions([]string{string(api.IdleUnheld), string(api.IdleCompute)}, cobra.ShellCompDirectiveNoFileComp),
		"output":      cobra.FixedCompletions(console.Formats(), cobra.ShellCompDirectiveNoFileComp),
	}
	register := func(cmd *cobra.Command, flag *pflag.Flag, fallback cobra.CompletionFunc) {
		if complete, known := completers[flag.Name]; known {
			fallback = complete
		}
		if fallback != nil {
			_ = cmd.RegisterFlagCompletionFunc(flag.Name, fallback) // It fails only if the flag is already registered.
		}
	}
	root.PersistentFlags().VisitAll(func(flag *pflag.Flag) { register(root, flag, nil) }) // several of kubectl's flags take a file
	for _, cmd := range root.Commands() {
		cmd.Flags().VisitAll(func(flag *pflag.Flag) { register(cmd, flag, cobra.NoFileCompletions) })
		if strings.Contains(cmd.Use, "POD") {
			cmd.ValidArgsFunction = completer(a.podNames)
		} else if cmd.ValidArgs == nil {
			cmd.ValidArgsFunction = cobra.NoFileCompletions
		}
	}
}

// completer prints no error when the cluster does not answer.
func completer(choices func(ctx context.Context, args []string, word string) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, word string) ([]string, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		return console.Completions(choices(ctx, args, word), word)
	}
}

func (a *app) podNames(ctx context.Context, args []string, word string) []string {
	c, err := a.connect()
	if err != nil || len(args) > 0 {
		return nil
	}
	var prefix string
	if kind, _, qualified := strings.Cut(word, "/"); qualified && console.IsPodKind(kind) {
		prefix = kind + "/"
	}
	return c.names(ctx, collection{"pods", c.namespace}, prefix)
}

func (a *app) namespaceNames(ctx context.Context, _ []string, _ string) []string {
	c, err := a.connect()
	if err != nil {
		return nil
	}
	return c.names(ctx, collection{resource: "namespaces"}, "")
}

func (a *app) containerNames(ctx context.Context, args []string, _ string) []string {
	_, pod, err := a.findPod(ctx, args, "")
	if err != nil {
		return nil
	}
	return containersOf(pod)
}

func (a *app) contextNames(context.Context, []string, string) []string {
	config, _ := a.kubeFlags.ToRawKubeConfigLoader().RawConfig() // after an error there are no contexts
	return slices.Collect(maps.Keys(config.Contexts))
}

// names returns as many as it could list.
func (c *cluster) names(ctx context.Context, from collection, prefix string) (names []string) {
	_ = each(ctx, c, from, selector{}, func(o *metav1.PartialObjectMetadata) { names = append(names, prefix+o.Name) })
	return names
}
