package cli

import (
	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
)

type table = render.Table

func (a *app) printChange(result api.Result) {
	a.Print(result, attachmentRows(result.Attachments, a.Output == console.Wide))
	a.PrintWarnings(result.Warnings)
}
