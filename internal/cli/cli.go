// Package cli implements gpuhotplugctl: thin commands that call [api.Client] and print tables or JSON.
package cli

import (
	"context"
	"io"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
)

// app holds the state that the commands share.
type app struct {
	*console.Console
	socket string
}

// Run runs the command that args name, and returns the exit status.
func Run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	a := &app{Console: console.New(stdout, stderr)}
	return a.Run(ctx, a.rootCommand(), args, a.fail)
}

func (a *app) client() *api.Client { return api.NewClient(a.socket) }
