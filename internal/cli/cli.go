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
	stdout, stderr io.Writer
	// out and notes collect stdout and stderr until flush, so that a failed write is noticed in one place.
	out, notes bytes.Buffer
	// waiting is nil unless stderr is a terminal.
	waiting *statusLine
	// exit is the status of a command that prints its result and still fails.
	exit int
}

// Run runs the command that args name, and returns the exit status.
func Run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	a := &app{stdout: stdout, stderr: stderr}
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
	if err := a.flush(); err != nil {
		_, _ = fmt.Fprintln(stderr, "error:", err)
		a.exit = cmp.Or(a.exit, exitStatus(api.ErrInternal))
	}
	return a.exit
}

// flush writes what has been printed so far. Only a command that streams needs to call it.
func (a *app) flush() error {
	if a.waiting != nil {
		a.waiting.erase()
	}
	_, err := a.out.WriteTo(a.stdout)
	_, _ = a.notes.WriteTo(a.stderr)
	if err != nil {
		a.out.Reset()
		return api.Errorf(api.ErrInternal, "write the output: %w", err)
	}
	return nil
}

// rootCommand builds the commands. An error of theirs that has no kind is one of usage.
func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "gpuhotplugctl",
		Short: "Give a running container GPUs, and take them back",
		Long:  rootHelp,
		Args:  noSuchCommand,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			a.showProgress(cmd)
			return a.checkFlags(cmd)
		},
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
		a.versionCommand(),
		a.completionCommand(),
	)
	a.addCompletion(root)
	return root
}

func (a *app) client() *api.Client { return api.NewClient(a.socket) }

func (a *app) checkFlags(cmd *cobra.Command) (err error) {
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
