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

// No device opens on a tmpfs that was mounted in a user namespace. Such a container gets each node as a mount,
// from a tmpfs made for that node alone: the host's node is not shared, and the new one can take any mode and label.

// bindSource names these mounts in mountinfo. They outlive the daemon, so every later release must know this name.
const bindSource = "gpuhotplug"

// namespaceToBindIn returns the mount namespace of a thread that is in another user namespace than we, or nil.
func namespaceToBindIn(thread string) (*os.File, error) {
	ours, err := os.Readlink("/proc/self/ns/user")
	if errors.Is(err, unix.ENOENT) {
		return nil, nil // this kernel has no user namespaces
	} else if err != nil {
		return nil, err
	}
	if theirs, err := os.Readlink(thread + "/ns/user"); err != nil || theirs == ours {
		return nil, err
	}
	return os.Open(thread + "/ns/mnt")
}

// boundByUs tells a node that bind mounted from one that the container was started with.
func (d *Dev) boundByUs(node *entry) (bool, error) {
	if d.hosts {
		return false, nil
	}
	mounts, err := mountsOf(node.filesystem(), d.mounts)
	return len(mounts) > 0 && mounts[0].FSType == "tmpfs" && mounts[0].Source == bindSource, err
}

// isPlaceholder knows the file that a node is mounted on. It is bare after a crash, or if the container has unmounted the node.
func (d *Dev) isPlaceholder(e *entry) bool {
	return d.namespace != nil && d.owns(e) && e.stat.Mode == unix.S_IFREG && e.stat.Size == 0
}

// bind mounts the node in its folder, unless its name is taken.
func (d *Dev) bind(folder *entry, node device.Node) error {
	name := path.Base(node.Path)
	if err := cannotCreate(node.Path, d.asOwner(func() error { return unix.Mknodat(int(folder.Fd()), name, unix.S_IFREG, 0) })); err != nil {
		return err
	}
	target, err := openEntry(folder.File, name)
	if err != nil {
		return cannotCreate(node.Path, err)
	}
	defer target.Close()
	if !d.isPlaceholder(target) {
		return nil
	}
	err = onSpareThread(func() error {
		mount, err := d.detachedNode(node)
		if err != nil {
			return err
		}
		defer unix.Close(mount)
		// From here on every path would be the container's, so none is used.
		if err := unix.Setns(int(d.namespace.Fd()), unix.CLONE_NEWNS); err != nil {
			return fmt.Errorf("enter its mount namespace: %w", err)
		}
		return unix.MoveMount(mount, "", int(target.Fd()), "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
	})
	if err != nil {
		return api.Errorf(api.ErrUnsupported, "mount %s in the container, which has a user namespace: %w: retry, or run the pod without `hostUsers: false`", node.Path, err)
	}
	return nil
}

// detachedNode returns a private mount of a new node. It spoils the calling thread.
func (d *Dev) detachedNode(node device.Node) (int, error) {
	// Before Linux 6.15 open_tree clones only what is mounted in the caller's namespace, so the thread gets one of its own.
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return -1, fmt.Errorf("make a mount namespace: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return -1, fmt.Errorf("make mounts private: %w", err)
	}
	if err := unix.Mount(bindSource, "/dev", "tmpfs", unix.MS_NOSUID|unix.MS_NOEXEC, "size=4k,mode=700"); err != nil {
		return -1, fmt.Errorf("mount a tmpfs: %w", err)
	}
	dir, err := os.Open("/dev")
	if err != nil {
		return -1, err
	}
	defer dir.Close()
	unix.Umask(0)
	if err := mknod(dir, node); err != nil {
		return -1, fmt.Errorf("make the node: %w", err)
	}
	made, err := openEntry(dir, path.Base(node.Path))
	if err != nil {
		return -1, err
	}
	defer made.Close()
	if err := d.relabel(made.File); err != nil {
		return -1, fmt.Errorf("label the node: %w", err)
	}
	return unix.OpenTree(int(made.Fd()), "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH)
}
