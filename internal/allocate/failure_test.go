package allocate

import (
	"testing"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/quota"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

func TestWhatAFailureMeansForARequest(t *testing.T) {
	const otherPod = "batch/job has 4"
	const outage = "the node cannot attach GPUs at the moment"
	const noRoom = "the scheduler has no room on the node for the reservation"
	resolved := func(e *entry) { e.resolved = true }
	tooMany := &refusal{reason: "only 4", state: stalled, permanent: true}
	for name, tc := range map[string]struct {
		request entry
		err     error
		state   state
		waits   bool
		public  string
	}{
		"too few are free":                  {asking(1, arriving, resolved), refuse(waiting, "free one", otherPod), waiting, true, "too few of the node's GPUs are free"},
		"a cap":                             {asking(1, arriving, resolved), refuse(overLimit, "free one", "may have 2"), overLimit, true, "may have 2"},
		"more than the node has":            {asking(5, arriving, resolved), tooMany, stalled, false, "only 4"},
		"a GPU has failed during the wait":  {asking(4, waiting, resolved), tooMany, stalled, true, "only 4"},
		"a quota":                           {asking(1, arriving, resolved), &quota.Exceeded{}, overLimit, true, outage},
		"the container restarts":            {asking(1, waiting, resolved), Stalled(api.Errorf(api.ErrNotFound, "down")), stalled, true, "the container is not running"},
		"the pod has ended":                 {asking(1, waiting, resolved), api.Errorf(api.ErrNotFound, "ended"), waiting, false, outage},
		"a cordon":                          {asking(1, waiting, resolved), errCordoned, waiting, true, errCordoned.Error()},
		"the scheduler has no room":         {asking(1, waiting, resolved), api.Errorf(api.ErrInsufficient, otherPod), waiting, true, noRoom},
		"no free GPU is in the class":       {asking(1, waiting, resolved), api.Errorf(api.ErrInsufficient, "%w", reserve.ErrNotInClass), stalled, true, noRoom},
		"an outage":                         {asking(1, waiting, resolved), api.Errorf(api.ErrUnavailable, "down"), waiting, true, outage},
		"an outage before it has resources": {asking(1, arriving), api.Errorf(api.ErrUnavailable, "down"), stalled, true, outage},
	} {
		if state, waits := tc.request.stateAfter(tc.err); state != tc.state || waits != tc.waits || publicReason(tc.err) != tc.public {
			t.Errorf("%s: got state %d, waiting %v and %q, want %d, %v and %q", name, state, waits, publicReason(tc.err), tc.state, tc.waits, tc.public)
		}
	}
}
