package reserve

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// orderedPlugin allocates its devices in order, and records each call as "pods x devices".
type orderedPlugin struct {
	SlaveCreator
	devices, calls []string
}

func (p *orderedPlugin) CreateSlaves(_ context.Context, _ Spec, pods, gpusEach int) (created []Reservation, _ error) {
	p.calls = append(p.calls, fmt.Sprint(pods, "x", gpusEach))
	for range pods {
		if len(p.devices) == 0 {
			return append(created, Reservation{Slave: "pending"}), api.Errorf(api.ErrUnavailable, "it was not admitted")
		}
		created, p.devices = append(created, Reservation{Slave: "for-" + p.devices[0], DeviceIDs: p.devices[:gpusEach]}), p.devices[gpusEach:]
	}
	return created, nil
}

func TestTheDevicePluginIsAskedUntilEveryWantIsMet(t *testing.T) {
	for name, tc := range map[string]struct {
		gang string
		// wants has the IDs that each want accepts. An ID is one letter.
		wants           []string
		free, allocates string
		calls, got      string
	}{
		"any two":                      {"", []string{"abc", "abc"}, "abc", "abc", "2x1", "ab"},
		"a gang shares a pod":          {"g", []string{"abc", "abc"}, "abc", "abc", "1x2", "ab"},
		"a gang that avoids a device":  {"g", []string{"bc", "bc"}, "abc", "abc", "2x1 1x1", "bc"},
		"the last device":              {"", []string{"c"}, "abc", "abc", "1x1 1x1 1x1", "c"},
		"wants in another order":       {"", []string{"b", "a"}, "ab", "ab", "2x1", "ba"},
		"a device that was just freed": {"", []string{"b"}, "b", "xb", "1x1 1x1", "b"},
		"another pod is faster":        {"", []string{"a", "b"}, "ab", "b", "2x1", "b"},
		"one device is not free":       {"", []string{"z", "a"}, "ab", "ab", "1x1", "a"},
	} {
		plugin, req := &orderedPlugin{devices: strings.Split(tc.allocates, "")}, Request{Spec: Spec{Gang: tc.gang}, Free: strings.Split(tc.free, "")}
		for _, accepted := range tc.wants {
			req.Selective = req.Selective || accepted != tc.free
			req.Wants = append(req.Wants, func(id string) bool { return strings.Contains(accepted, id) })
		}
		result, err := DevicePlugin{Slaves: plugin}.Reserve(t.Context(), req)
		var got string
		for _, d := range result.Devices {
			if got += d.ID; d.ID != "" && !slices.Contains(result.Slaves, d.Slave) {
				t.Errorf("%s: slave pod %s is not listed", name, d.Slave)
			}
		}
		if calls := strings.Join(plugin.calls, " "); calls != tc.calls || got != tc.got || errors.Is(err, api.ErrUnavailable) != (len(got) < len(tc.wants)) {
			t.Errorf("%s: the calls %q gave %q, %v", name, calls, got, err)
		}
	}
}
