package hotplug

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
)

const (
	longestNotice = 5 * time.Minute
	// A notice names this many processes in each of its events, and in all.
	namedPerEvent = 16
	maxNamed      = 8 * namedPerEvent
)

// vigil is what is known of the use of a GPU that is on loan. It is lost with the daemon,
// which then warns again and counts idleness from its own start.
type vigil struct {
	// heralded is the lease whose end has been announced, named the processes in that, and searched the last look for more.
	heralded ledger.Lease
	named    []int
	searched time.Time
	// sampled is the last look for use, and used the last that found some. warned is set by the notice of idleness.
	sampled, used, warned time.Time
}

func (p *pass) vigilOf(a ledger.Attachment) *vigil {
	if p.note.vigils == nil {
		p.note.vigils = map[string]*vigil{}
	}
	if p.note.vigils[a.ID] == nil {
		p.note.vigils[a.ID] = &vigil{}
	}
	return p.note.vigils[a.ID]
}

func (p *pass) endVigils() {
	watched := append(p.mine(ledger.Attached), where(p.mine(), onLease)...)
	maps.DeleteFunc(p.note.vigils, func(id string, _ *vigil) bool { return !watched.has(ledger.Attachment{ID: id}) })
	if len(p.note.vigils) == 0 {
		p.note.vigils = nil
	}
}

// noticeFor returns how long before the end of a span its owner is warned.
func noticeFor(span api.Duration) time.Duration { return min(longestNotice, time.Duration(span)/2) }

// giveNotice tells the pod's owner which processes a forced detach will end. unlisted is why they are not known.
func (p *pass) giveNotice(reason string, holders []api.Process, unlisted error, format string, args ...any) {
	head := fmt.Sprintf(format, args...)
	var names []string
	for _, h := range holders {
		// The owner sees the container's PIDs, and not the host's.
		names = union(names, []string{fmt.Sprintf("PID %d (%s)", h.ContainerPID, h.Command)})
	}
	if len(names) > maxNamed {
		names = append(names[:maxNamed-1], fmt.Sprintf("%d more", len(names)-maxNamed+1))
	}
	switch {
	case unlisted != nil:
		p.alarm(reason, "%s. Processes that hold it then will be ended; they cannot be listed: %v", head, unlisted)
	case len(names) == 0:
		p.alarm(reason, "%s. No process holds it now; any that does then will be ended", head)
	}
	for some := range slices.Chunk(names, namedPerEvent) {
		p.alarm(reason, "%s. These processes hold it, and will be ended then: %s", head, strings.Join(some, ", "))
	}
}

func pidsOf(processes []api.Process) (pids []int) {
	for _, process := range processes {
		pids = append(pids, process.PID)
	}
	return pids
}
