package allocate

import (
	"slices"
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// short is a request that lacks nothing but free GPUs, on a node with four. Its pod's grace period identifies it.
func short(count int, grace time.Duration, changes ...func(*entry)) entry {
	return asking(count, waiting, append([]func(*entry){func(e *entry) {
		e.wantsPlaceholders, e.capacity, e.reason, e.spec.Grace = true, 4, "too few are free", grace
	}}, changes...)...)
}

func TestWhichRequestsGetPlaceholders(t *testing.T) {
	yielded := func(e *entry) { e.blocksUntil = now }
	for name, tc := range map[string]struct {
		queue []entry
		// want has the grace period of each placeholder.
		want []time.Duration
	}{
		"one for each GPU":                   {[]entry{short(2, 1), short(1, 2)}, []time.Duration{1, 1, 2}},
		"an earlier request can take any":    {[]entry{short(1, 9), short(1, 2)}, []time.Duration{9, 9}},
		"no more than the node has":          {[]entry{short(3, 1), short(2, 2), short(1, 3)}, []time.Duration{1, 1, 1, 3}},
		"each resource is counted by itself": {[]entry{short(4, 1), short(1, 2, func(e *entry) { e.Resource = "other" })}, []time.Duration{1, 1, 1, 1, 2}},
		"none for a chosen GPU":              {[]entry{short(1, 1, func(e *entry) { e.named = []device.GPU{gpu(0)} })}, nil},
		"none while it is stalled":           {[]entry{short(1, 1, func(e *entry) { e.state = stalled })}, nil},
		"none while it lacks something else": {[]entry{short(1, 1, func(e *entry) { e.wantsPlaceholders = false })}, nil},
		"after yielding, only for one GPU":   {[]entry{short(2, 1, yielded), short(1, 2, yielded)}, []time.Duration{2}},
	} {
		var got []time.Duration
		for _, spec := range wantedPlaceholders(tc.queue, now) {
			got = append(got, spec.Grace)
		}
		if !slices.Equal(got, tc.want) {
			t.Errorf("%s: got %v, want %v", name, got, tc.want)
		}
	}
}

func TestWhenPlaceholdersStayAsTheyAre(t *testing.T) {
	preempting := func(e *entry) { e.spec.Priority.Preempts, e.Since = true, now }
	onDemand := ledger.Attachments{{Phase: ledger.Attached, Terms: target.Terms{FromPod: true}}}
	kept := ledger.Attachments{{Phase: ledger.Attached, Terms: target.Terms{FromPod: true, Kept: true}}}
	for name, tc := range map[string]struct {
		request     entry
		attachments ledger.Attachments
		waited      time.Duration
		want        bool
	}{
		"a request waits":                     {short(1, 0), onDemand, 0, false},
		"a request reserves":                  {asking(1, reserving), nil, 0, true},
		"a caller may reconnect":              {asking(1, waiting), nil, 0, true},
		"that caller has not come back":       {asking(1, waiting, func(e *entry) { e.blocksUntil = now }), nil, 0, false},
		"an on-demand GPU may be returned":    {short(1, 0, preempting), onDemand, 0, true},
		"that GPU has not been returned":      {short(1, 0, preempting), onDemand, returnTime, false},
		"its container keeps that GPU":        {short(1, 0, preempting), kept, 0, false},
		"a GPU is on its way to be available": {short(1, 0, preempting), ledger.Attachments{{Phase: ledger.Releasing}}, 0, true},
	} {
		if got := leavePlaceholders([]entry{tc.request}, tc.attachments, now+ledger.Uptime(tc.waited)); got != tc.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestTheOrderOfTheQueue(t *testing.T) {
	request := func(name string, arrived ledger.Uptime, priority target.Priority) entry {
		return asking(1, waiting, func(e *entry) { e.Request, e.Since, e.spec.Priority = name, arrived, priority })
	}
	low, high := target.Priority{FromTarget: true, Value: -1}, target.Priority{FromTarget: true, Value: 1000}
	var q queue
	for _, e := range []entry{request("low", 1, low), request("late", 3, high), request("early", 2, high), request("our own class", 4, target.Priority{})} {
		q.put(e)
	}
	var got []string
	for _, e := range q.list() {
		got = append(got, e.Request)
	}
	if want := []string{"our own class", "early", "late", "low"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
