package cli

import (
	"github.com/gpuhotplug/gpuhotplug/api"
)

func (a *app) fail(err *api.Error) {
	a.exit = exitStatus(err.Kind)
	if a.output == outputJSON {
		a.printJSON(map[string]*api.Error{"error": err})
		return
	}
	a.notef("error: %s", err.Message)
	if len(err.Processes) > 0 {
		a.notes.WriteByte('\n')
		processRows(err.Processes).writeTo(&a.notes, false)
	}
}

func exitStatus(kind api.Kind) int {
	switch kind {
	case api.ErrInvalid:
		return 2
	case api.ErrNotFound:
		return 3
	case api.ErrInsufficient:
		return 4
	case api.ErrBusy:
		return 5
	case api.ErrUnsupported:
		return 6
	case api.ErrDenied:
		return 7
	case api.ErrUnavailable:
		return 8
	default:
		return 1
	}
}
