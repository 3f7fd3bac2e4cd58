// Command kubectl-gpu is the kubectl plugin that gives a running pod GPUs, and shows who has which.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/gpuhotplug/gpuhotplug/internal/kubectlgpu"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	os.Exit(kubectlgpu.Run(ctx, os.Args[0], os.Args[1:], os.Stdout, os.Stderr))
}
