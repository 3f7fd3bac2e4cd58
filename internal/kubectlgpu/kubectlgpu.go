// Package kubectlgpu implements `kubectl gpu`. It talks only to the API server, with the user's own permissions: it asks a pod's
// node through the annotations of self-service, and reads Events and GPUAttachment objects.
package kubectlgpu

import (
	"context"
	"flag"
	"io"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/klog/v2"

	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
)

const rootHelp = `Give a running pod GPUs and take them back, and see who has which. The role edit in the pod's namespace is enough
for every command but nodes and list -A.

A flag with an empty value is an error. A duration is written like 90s, 30min, 1h30m or 2d.

With -o json or -o yaml, stdout has the result, or after any error {"error": {"kind": ..., "message": ...}}.
Progress, warnings and hints go to stderr. The exit status is that of gpuhotplugctl:

  1  internal      any other error
  2  invalid       bad usage, or an ambiguous container
  3  not_found     no such pod or running container, or no lease to renew
  4  insufficient  not enough free GPUs
  5  busy          processes hold the GPU, or another request of the pod is waiting
  6  unsupported   the container cannot be handled safely, or the cluster lacks the GPUAttachment CRD
  7  denied        a missing permission, a quota or limit, or a cordoned node
  8  unavailable   the API server or the node does not answer, or the command was interrupted`

// completionProgram is the name under which kubectl runs a plugin's completion.
const completionProgram = "kubectl_complete-gpu"

// app holds the state that the commands share.
type app struct {
	*console.Console
	kubeFlags *genericclioptions.ConfigFlags
}

func newApp(stdout, stderr io.Writer) *app {
	return &app{Console: console.New(stdout, stderr), kubeFlags: genericclioptions.NewConfigFlags(true)}
}

// Run runs the command that args name, and returns the exit status. program is the path by which the process was started.
func Run(ctx context.Context, program string, args []string, stdout, stderr io.Writer) int {
	if strings.TrimSuffix(filepath.Base(program), ".exe") == completionProgram {
		args = append([]string{cobra.ShellCompRequestCmd}, args...)
	}
	return newApp(stdout, stderr).run(ctx, args)
}

func (a *app) run(ctx context.Context, args []string) int {
	return a.Run(ctx, a.rootCommand(), args, a.Fail)
}

func (a *app) rootCommand() *cobra.Command {
	root := a.RootCommand("kubectl-gpu", "Give a running pod GPUs, and take them back", rootHelp)
	root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl gpu"}
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error { return a.CheckFlags(cmd.Flags()) }
	a.kubeFlags.CacheDir = nil // nothing is cached
	a.kubeFlags.AddFlags(root.PersistentFlags())
	var logFlags flag.FlagSet
	klog.InitFlags(&logFlags)
	root.PersistentFlags().AddGoFlag(logFlags.Lookup("v"))
	root.AddCommand(
		a.attachCommand(),
		a.detachCommand(),
		a.renewCommand(),
		a.listCommand(),
		a.nodesCommand(),
		a.explainCommand(),
		a.VersionCommand("Print the version of the plugin"),
		a.CompletionCommand("kubectl-gpu"),
	)
	console.NormaliseValues(root)
	a.addCompletion(root)
	return root
}
