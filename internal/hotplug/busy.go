package hotplug

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
)

// namedHolders is how many processes a message names. The error's data has them all.
const namedHolders = 5

// busy is the refusal of a detach without force.
func (m *Manager) busy(holders []api.Process, format string, args ...any) error {
	message := fmt.Sprintf("the GPU is in use%s, so %s: stop what holds it, or end that with --force", by(holders), fmt.Sprintf(format, args...))
	if slices.ContainsFunc(m.parts.Ledger.View().Grants, func(g ledger.Grant) bool {
		return slices.ContainsFunc(holders, func(h api.Process) bool { return h.PID == g.Container.PID && !h.Foreign })
	}) {
		message += " (a holder is its container's first process, so ending it stops the container)"
	}
	return &api.Error{Kind: api.ErrBusy, Message: message, Processes: holders}
}

// stuck is the failure of a detach whose holders will not die, or are not ours to end.
func stuck(holders []api.Process) error {
	return &api.Error{Kind: api.ErrBusy, Processes: holders, Message: "access is revoked, but the GPU stays reserved since it is still held" + by(holders) +
		": end what holds it, or delete the pod, and the detach finishes by itself"}
}

func by(holders []api.Process) string {
	var names []string
	for _, h := range holders {
		name := fmt.Sprintf("PID %d (%s)", h.PID, h.Command)
		if h.Foreign {
			name += " in another container of the pod"
		}
		names = union(names, []string{name})
		if len(names) > namedHolders {
			names[namedHolders] = "others"
			break
		}
	}
	if len(names) == 0 {
		return ""
	}
	return " by " + strings.Join(names, ", ")
}
