// Command gpuhotplugctl gives a running container GPUs and takes them back, through gpuhotplugd.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/gpuhotplug/gpuhotplug/internal/cli"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	os.Exit(cli.Run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}
