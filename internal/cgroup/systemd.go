package cgroup

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/device"
)

// unusedMinor is the highest there is. Only a rule for a whole major allows it.
const unusedMinor = 1<<20 - 1

// allowEntry is one DeviceAllow= of a unit.
type allowEntry struct{ Path, Permissions string }

// entryFor names the device by number, which systemd resolves without a node on the host.
func entryFor(d device.Number) allowEntry { return allowEntry{"/dev/char/" + d.String(), "rw"} }

func (g Group) isScope() bool { return strings.HasSuffix(g.Path, ".scope") }

// tellSystemd changes the DeviceAllow= list of g's scope, if it is one.
// systemd applies that list again on every reload and property change, over whatever the kernel has.
func (g Group) tellSystemd(ctx context.Context, allow, deny []device.Number) error {
	unit := path.Base(g.Path)
	if !g.isScope() || !g.exists() {
		return nil
	}
	bus, err := g.connect(ctx)
	if err != nil {
		return noSystemd(err)
	}
	defer bus.Close()
	current, filtered, err := bus.deviceAllow(ctx, unit)
	if err != nil || !filtered { // there a first entry would mean "only this"
		return noSystemd(err)
	}

	wanted := editEntries(current, allow, deny)
	if slices.Equal(wanted, current) {
		return nil
	}
	unknown, err := g.unknownToSystemd(current, deny)
	if err != nil {
		return err
	}
	wanted = editEntries(wanted, unknown, nil)
	set := func() error { return noSystemd(bus.setDeviceAllow(ctx, unit, wanted)) }
	if g.h.V2 {
		return set()
	}
	// On v1 systemd denies everything and then allows each entry. The workload must not run in between.
	return g.WhileFrozen(ctx, set)
}

func editEntries(entries []allowEntry, allow, deny []device.Number) []allowEntry {
	entries = slices.Clone(entries)
	for _, d := range allow {
		if !slices.Contains(entries, entryFor(d)) {
			entries = append(entries, entryFor(d))
		}
	}
	for _, d := range deny {
		entries = slices.DeleteFunc(entries, func(e allowEntry) bool { return e == entryFor(d) })
	}
	return entries
}

// unknownToSystemd returns the devices that were granted in the kernel only, as NVIDIA's legacy hook does.
// The container would lose them when our change makes systemd regenerate its filter.
func (g Group) unknownToSystemd(entries []allowEntry, except []device.Number) ([]device.Number, error) {
	f, err := g.filter()
	if err != nil {
		return nil, err
	}
	known := slices.Clone(except)
	for _, e := range entries {
		if d, ok := e.device(); ok {
			known = append(known, d)
		}
	}
	var unknown []device.Number
	for _, d := range f.named() {
		allowed, err := f.allows(d)
		if err != nil {
			return nil, err
		}
		wholeMajor, err := f.allows(device.Number{Major: d.Major, Minor: unusedMinor})
		if err != nil {
			return nil, err
		}
		if allowed && !wholeMajor && !slices.Contains(known, d) {
			unknown = append(unknown, d)
		}
	}
	return unknown, nil
}

// device returns the single character device that e lets the unit read and write, if it is such an entry.
func (e allowEntry) device() (d device.Number, ok bool) {
	if !strings.Contains(e.Permissions, "r") || !strings.Contains(e.Permissions, "w") {
		return d, false
	}
	if _, err := fmt.Sscanf(e.Path, "/dev/char/%d:%d", &d.Major, &d.Minor); err == nil {
		return d, true
	}
	var stat unix.Stat_t
	if !strings.HasPrefix(e.Path, "/dev/") || unix.Stat(e.Path, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFCHR {
		return d, false
	}
	return device.Number{Major: unix.Major(stat.Rdev), Minor: unix.Minor(stat.Rdev)}, true
}

func noSystemd(err error) error {
	if err == nil {
		return nil
	}
	return api.Errorf(api.ErrUnavailable, "ask systemd, which owns the cgroup (%w): check `systemctl status`, then retry", err)
}
