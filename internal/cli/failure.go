package cli

import (
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
)

const unconfirmedNote = "note: an unconfirmed process could not be inspected in time, or has only a shared device file open. " +
	"It may not be using the GPU, so --force does not kill it"

// fail prints an error with the processes that it names.
func (a *app) fail(cause error) {
	err := api.AsError(cause)
	err.Message = advice.OneLine(cause) // setup can report several failures without involving the daemon.
	if a.Fail(err); a.IsStructured() {
		return
	}
	if len(err.Processes) > 0 {
		a.Notes.WriteByte('\n')
		processRows(err.Processes).Write(&a.Notes, false)
	}
	if slices.ContainsFunc(err.Processes, func(p api.Process) bool { return p.Unconfirmed }) {
		a.Notes.WriteByte('\n')
		a.Notef(unconfirmedNote)
	}
}
