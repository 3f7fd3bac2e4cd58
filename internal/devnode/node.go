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
	// Restricted is the device, with a mode or label that keeps some users out.
	Restricted
	// Usable is the device, for every user, or as the host's /dev has it.
	Usable
	// Bound is the host's node, mounted there when the container started, as NVIDIA's legacy hook does.
	Bound
)

// State looks at the node's path.
func (d *Dev) State(node device.Node) (State, error) {
	folder, err := d.openFolder(node)
	if folder == nil {
		return Absent, err
	}
	defer folder.Close()
	found, state, err := d.open(folder, node)
	if found != nil {
		found.Close()
	}
	return state, err
}

// Make makes the node usable. It replaces nothing that the container put there.
func (d *Dev) Make(node device.Node) error {
	folder, err := d.makeFolder(node)
	if err != nil {
		return err
	}
	defer folder.Close()
	if d.owns(folder) {
		if err := d.create(folder, node); err != nil {
			return err
		}
	}
	found, state, err := d.open(folder, node)
	if found != nil {
		defer found.Close()
	}
	switch {
	case err != nil:
		return err
	case state == Absent && !d.owns(folder):
		return d.notOurs(node)
	case state == Absent:
		return api.Errorf(api.ErrUnsupported, "%s in the container is something other than device %v: remove it there, then retry", node.Path, node.Number)
	case state == Restricted:
		if err := errors.Join(d.mend(folder, folderMode(node)), d.mend(found, mode)); err != nil {
			return api.Errorf(api.ErrUnsupported, "set the mode and label of %s in the container: %w: remove it there, then retry", node.Path, err)
		}
	}
	return nil
}

// create makes the node, unless its name is taken.
func (d *Dev) create(folder *entry, node device.Node) error {
	if d.namespace != nil {
		return d.bind(folder, node)
	}
	return cannotCreate(node.Path, mknod(folder.File, node))
}

func mknod(dir *os.File, node device.Node) error {
	return unix.Mknodat(int(dir.Fd()), path.Base(node.Path), unix.S_IFCHR|mode, int(unix.Mkdev(node.Major, node.Minor)))
}

func cannotCreate(name string, err error) error {
	if err == nil || errors.Is(err, unix.EEXIST) {
		return nil
	}
	return api.Errorf(api.ErrUnsupported, "create %s in the container: %w: make its /dev writable and free some room in it, then retry", name, err)
}

// Remove removes the node, and then its folder if that is empty. It leaves anything else at its path alone.
func (d *Dev) Remove(node device.Node) error {
	folder, err := d.openFolder(node)
	if folder == nil {
		return err
	}
	defer folder.Close()
	found, state, err := d.open(folder, node)
	if found != nil {
		defer found.Close()
	}
	if err != nil || !d.owns(folder) {
		return err
	}
	if state == Usable || state == Restricted || found != nil && d.isPlaceholder(found) {
		// Should the container swap the entry now, it loses an entry of its own /dev and no more.
		// From outside its mount namespace, unlinking also takes away what is mounted on the entry.
		if err := unix.Unlinkat(int(folder.Fd()), path.Base(node.Path), 0); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("remove %s from the container: %w", node.Path, err)
		}
	}
	d.pruneFolder(node)
	return nil
}

// open returns a handle to whatever is at the node's name in its folder, or nil.
func (d *Dev) open(folder *entry, node device.Node) (*entry, State, error) {
	found, err := openEntry(folder.File, path.Base(node.Path))
	if errors.Is(err, unix.ENOENT) {
		return nil, Absent, nil
	} else if err != nil {
		return nil, Absent, fmt.Errorf("look at %s in the container: %w", node.Path, err)
	}
	if !found.is(unix.S_IFCHR) || found.stat.Rdev_major != node.Major || found.stat.Rdev_minor != node.Minor {
		return found, Absent, nil
	}
	if found.filesystem() != d.filesystem {
		ours, err := d.boundByUs(found)
		if err != nil {
			return found, Absent, err
		}
		if !ours {
			// A container that mounts one of its own nodes there does not make that one it was started with.
			if hosts, err := d.comesFromHost(found); !hosts {
				return found, Usable, err
			}
			return found, Bound, nil
		}
	}
	if d.restricts(found, mode) || d.restricts(folder, folderMode(node)) {
		return found, Restricted, nil
	}
	return found, Usable, nil
}
