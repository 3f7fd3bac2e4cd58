// Package console has what gpuhotplugctl and kubectl-gpu do alike around their commands: reading flags as people type them,
// printing results and errors in each output format, and showing progress. The command gpu needs only package render, and stays small.
package console

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
)

// Console is the output of one command.
type Console struct {
	// Output is the value of -o.
	Output string
	// Out and Notes collect stdout and stderr until [Console.Flush], so that a failed write is noticed in one place.
	Out, Notes bytes.Buffer
	// Exit is the status of a command that prints its result and still fails.
	Exit int

	stdout, stderr io.Writer
	// waiting is nil unless stderr is a terminal.
	waiting *statusLine
}

// New returns a console that writes to stdout and stderr.
func New(stdout, stderr io.Writer) *Console { return &Console{stdout: stdout, stderr: stderr} }

// Run runs the command that args name, and returns the exit status. It passes the command's error to fail, which calls
// [Console.Fail]. An error without a kind is bad usage.
func (c *Console) Run(ctx context.Context, root *cobra.Command, args []string, fail func(error)) int {
	// Cobra reads os.Args if it is given nil.
	root.SetArgs(append([]string{}, args...))
	root.SetOut(&c.Out)
	root.SetErr(&c.Notes)
	if cmd, err := root.ExecuteContextC(ctx); err != nil {
		if _, hasKind := errors.AsType[*api.Error](err); !hasKind {
			err = api.Errorf(api.ErrInvalid, "%w; see `%s --help`", err, cmd.CommandPath())
			for _, format := range []string{JSON, YAML} {
				if render.AsksFor(format, args) {
					c.Output = format
				}
			}
		}
		if ctx.Err() != nil {
			err = fmt.Errorf("interrupted: %w", err)
		}
		fail(err)
	}
	if err := c.Flush(); err != nil {
		_, _ = fmt.Fprintln(c.stderr, "error:", err)
		c.Exit = cmp.Or(c.Exit, render.ExitStatus(api.ErrInternal))
	}
	return c.Exit
}

// Flush writes what has been printed so far. Only a command that streams needs to call it.
func (c *Console) Flush() error {
	if c.waiting != nil {
		c.waiting.erase()
	}
	_, err := c.Out.WriteTo(c.stdout)
	_, _ = c.Notes.WriteTo(c.stderr)
	if err != nil {
		c.Out.Reset()
		return api.Errorf(api.ErrInternal, "write the output: %w", err)
	}
	return nil
}

// Fail prints an error, and sets the exit status for its kind.
func (c *Console) Fail(cause error) {
	err := api.AsError(cause)
	c.Exit = render.ExitStatus(err.Kind)
	if c.IsStructured() {
		c.PrintValue(map[string]*api.Error{"error": err})
		return
	}
	c.Notef("error: %s", err.Message)
}
