// Package cli is gpuhotplugctl: thin commands over [api.Client], with tables and JSON.
package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/gpuhotplug/gpuhotplug/api"
)

const (
	outputTable = "table"
	outputJSON  = "json"
)

// app is what the commands share.
type app struct {
	socket, output string
	// out and notes collect stdout and stderr, so that a failed write is noticed in one place.
	out, notes bytes.Buffer
	// exit is the status of a command that prints its result and still fails.
	exit int
}

// Run runs the command that args name, and returns the exit status.
func Run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	a := &app{}
	root := a.rootCommand()
	// Cobra reads os.Args in place of nil.
	root.SetArgs(append([]string{}, args...))
	root.SetOut(&a.out)
	root.SetErr(&a.notes)
	if cmd, err := root.ExecuteContextC(ctx); err != nil {
		if _, hasKind := errors.AsType[*api.Error](err); !hasKind {
			err = api.Errorf(api.ErrInvalid, "%w; see `%s --help`", err, cmd.CommandPath())
			if asksForJSON(args) {
				a.output = outputJSON
			}
		}
		if ctx.Err() != nil {
			err = fmt.Errorf("interrupted: %w", err)
		}
		a.fail(api.AsError(err))
	}
	if _, err := a.out.WriteTo(stdout); err != nil {
		a.notef("error: write the output: %v", err)
		a.exit = cmp.Or(a.exit, exitStatus(api.ErrInternal))
	}
	_, _ = a.notes.WriteTo(stderr)
	return a.exit
}

// rootCommand builds the commands. An error of theirs that has no kind is one of usage.
func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:               "gpuhotplugctl",
		Short:             "Give a running container GPUs, and take them back",
		Args:              noSuchCommand,
		PersistentPreRunE: a.checkFlags,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if a.output == outputJSON {
				return errors.New("name a command")
			}
			return cmd.Help()
		},
		SilenceErrors:              true,
		SilenceUsage:               true,
		SuggestionsMinimumDistance: 2,
	}
	flags := root.PersistentFlags()
	flags.StringVar(&a.socket, "socket", cmp.Or(os.Getenv("GPUHOTPLUG_SOCKET"), api.DefaultSocket),
		"`path` of the daemon's socket; also GPUHOTPLUG_SOCKET")
	flags.StringVarP(&a.output, "output", "o", outputTable, "output `format`: table or json")
	root.AddCommand(a.attachCommand(), a.detachCommand(), a.listCommand(), a.gpusCommand(), a.statusCommand(),
		a.setupCommand(), a.versionCommand(), a.completionCommand())
	return root
}

func (a *app) client() *api.Client { return api.NewClient(a.socket) }

func (a *app) checkFlags(cmd *cobra.Command, _ []string) (err error) {
	if a.output != outputTable && a.output != outputJSON {
		return fmt.Errorf("unknown output format %q: use table or json", a.output)
	}
	// A script's unset variable must not turn into a default, least of all into "every container".
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		if flag.Value.String() == "" {
			err = fmt.Errorf("--%s is empty: give it a value, or leave it out", flag.Name)
		}
	})
	return err
}
