package cli

import (
	"cmp"
	"os"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
)

const rootHelp = `Give a running container GPUs, and take them back. Run it as root on the pod's node.

A flag with an empty value is an error, so a script's unset variable never selects everything.
A duration is written like 90s, 30min, 1h30m or 2d. Capital letters mean the same, so M is minutes.

Retries:
Every command that changes something sends a request ID, which is random unless you give --request-id.
If the outcome is unknown, after Ctrl-C or because the daemon stopped, the error shows the ID.
Repeat the command with that ID, and the request takes effect only once.

Output and exit status:
With -o json or -o yaml, stdout has the result of the socket method. After any error, including bad usage, it has
` + "`" + `{"error": {"kind": ..., "message": ...}}` + "`" + `. Warnings and hints go to stderr.
Characters that are not printable are escaped in every format.

  1  internal      any other error, including a kind that this version does not know
  2  invalid       bad usage, an ambiguous target, or part of a gang
  3  not_found     no such pod, running container or GPU here, or the GPU is not hot-plugged into that pod
  4  insufficient  not enough free GPUs
  5  busy          processes hold the GPU; the error lists them
  6  unsupported   this container or host cannot be handled safely
  7  denied        not root, refused by policy or by the API server, or the node is cordoned
  8  unavailable   the daemon or one of its dependencies cannot be reached, or the call was interrupted`

// Commands returns the tree of commands, from which the reference is generated.
func Commands() *cobra.Command { return (&app{Console: console.New(nil, nil)}).rootCommand() }

// rootCommand builds the commands. If a command returns an error without a kind, [Run] reports it as bad usage.
func (a *app) rootCommand() *cobra.Command {
	root := a.RootCommand("gpuhotplugctl", "Give a running container GPUs, and take them back", rootHelp)
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		cmd.SetContext(api.WithProgress(cmd.Context(), a.ShowProgress(cmd.Flags().Changed("wait"))))
		return a.CheckFlags(cmd.Flags())
	}
	flags := root.PersistentFlags()
	flags.StringVar(&a.socket, "socket", cmp.Or(os.Getenv("GPUHOTPLUG_SOCKET"), api.DefaultSocket),
		"`path` of the daemon's socket; also GPUHOTPLUG_SOCKET")
	root.AddCommand(
		a.attachCommand(),
		a.detachCommand(),
		a.scaleCommand(),
		a.moveCommand(),
		a.renewCommand(),
		a.listCommand(),
		a.gpusCommand(),
		a.statusCommand(),
		a.doctorCommand(),
		a.eventsCommand(),
		a.setupCommand(),
		a.VersionCommand("Print the version of gpuhotplugctl; status shows the daemon's version"),
		a.CompletionCommand("gpuhotplugctl"),
	)
	console.NormaliseValues(root)
	a.addCompletion(root)
	return root
}
