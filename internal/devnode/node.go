package devnode

import (
	"errors"
	"fmt"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/device"
)

// mode lets a workload that is not root open the node. The cgroup is what guards the device.
const mode = 0o666

// State says what is at a node's path.
type State int

// The states of a node.
const (
	// Absent is nothing, or something other than the device.
	Absent State = iota
	// Restricted is the device, with a mode that keeps some users out.
	Restricted
	// Usable is the device, for every user, or as the host's /dev has it.
	Usable
	// Bound is the host's node, mounted there when the container started, as NVIDIA's legacy hook does.
	Bound
)

// State looks at the node's path.
func (d *Dev) State(node device.Node) (State, error) {
	entry, state, err := d.open(node)
	if entry != nil {
		entry.Close()
	}
	return state, err
}

// Make makes the node usable. It replaces nothing that the container put there.
func (d *Dev) Make(node device.Node) error {
	name, err := nameOf(node)
	if err != nil {
		return err
	}
	if !d.hosts {
		err := unix.Mknodat(int(d.dir.Fd()), name, unix.S_IFCHR|mode, int(unix.Mkdev(node.Major, node.Minor)))
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return api.Errorf(api.ErrUnsupported, "create %s in the container: %w: make its /dev writable and free some room in it, then retry", node.Path, err)
		}
	}
	entry, state, err := d.open(node)
	switch {
	case err != nil:
		return err
	case state == Absent && d.hosts:
		return api.Errorf(api.ErrUnsupported, "the container has the host's /dev, which lacks %s: run nvidia-smi on the host to create it, then retry", node.Path)
	case state == Absent:
		return api.Errorf(api.ErrUnsupported, "%s in the container is something other than device %v: remove it there, then retry", node.Path, node.Number)
	}
	defer entry.Close()
	if state != Restricted {
		return nil
	}
	// The umask has cut the mode. Go through the descriptor, since the name may be a symlink by now.
	if err := unix.Chmod(fmt.Sprintf("/proc/self/fd/%d", entry.Fd()), mode); err != nil {
		return api.Errorf(api.ErrUnsupported, "set the mode of %s in the container: %w: remove it there, then retry", node.Path, err)
	}
	return nil
}

// Remove removes the node, and leaves anything else at its path alone.
func (d *Dev) Remove(node device.Node) error {
	state, err := d.State(node)
	if err != nil || state == Absent || d.hosts {
		return err
	}
	// Should the container swap the entry now, it loses an entry of its own /dev and no more.
	if err := unix.Unlinkat(int(d.dir.Fd()), path.Base(node.Path), 0); err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("remove %s from the container: %w", node.Path, err)
	}
	return nil
}

// open returns a handle to the node unless it is Absent.
func (d *Dev) open(node device.Node) (*os.File, State, error) {
	name, err := nameOf(node)
	if err != nil {
		return nil, Absent, err
	}
	entry, stat, err := openEntry(d.dir, name)
	if errors.Is(err, unix.ENOENT) {
		return nil, Absent, nil
	} else if err != nil {
		return nil, Absent, fmt.Errorf("look at %s in the container: %w", node.Path, err)
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFCHR || stat.Rdev_major != node.Major || stat.Rdev_minor != node.Minor {
		entry.Close()
		return nil, Absent, nil
	}
	if filesystemOf(stat) != d.filesystem {
		return entry, Bound, nil
	}
	if stat.Mode&mode == mode || d.hosts {
		return entry, Usable, nil
	}
	return entry, Restricted, nil
}

func nameOf(node device.Node) (string, error) {
	dir, name := path.Split(node.Path)
	if dir != "/dev/" || path.Clean(node.Path) != node.Path {
		return "", fmt.Errorf("node %q is not directly under /dev", node.Path)
	}
	return name, nil
}
