// Package devnode creates and removes device nodes in a container's /dev, by system calls from the host.
//
// The container can change its files at any moment. So every call is made relative to one descriptor of its
// /dev, on a single path component, and follows no symlink: there is no path for the container to redirect.
package devnode

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// Dev is a container's /dev.
type Dev struct {
	dir *os.File
	// filesystem is the st_dev of dir.
	filesystem uint64
	// hosts says that the container has the host's /dev, in which nothing is ours to change.
	hosts bool
}

// Open opens the /dev of a process. The caller must confirm afterwards that pid has not been reused.
func Open(pid int) (*Dev, error) {
	root, thread, err := openRoot(pid)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	dir, stat, err := openEntry(root, "dev")
	if err != nil {
		return nil, api.Errorf(api.ErrUnsupported, "open the container's /dev (%w): restart the container", err)
	}
	dev := &Dev{dir: dir, filesystem: filesystemOf(stat)}
	if err := dev.classify(thread); err != nil {
		dir.Close()
		return nil, err
	}
	return dev, nil
}

// openRoot also returns the folder in /proc that it went through. The first thread may have exited, and then has no root.
func openRoot(pid int) (root *os.File, thread string, err error) {
	tasks := fmt.Sprintf("/proc/%d/task/", pid)
	threads, err := os.ReadDir(tasks)
	if err != nil {
		return nil, "", err
	}
	names := []string{strconv.Itoa(pid)}
	for _, entry := range threads {
		names = append(names, entry.Name())
	}
	for _, name := range names {
		if root, err = os.OpenFile(tasks+name+"/root", unix.O_PATH|unix.O_DIRECTORY, 0); !errors.Is(err, unix.ENOENT) {
			return root, tasks + name, err
		}
	}
	return nil, "", err
}

// Close releases the descriptor.
func (d *Dev) Close() error { return d.dir.Close() }

// classify makes sure that d is either the host's /dev, or a tmpfs that the host does not see.
// A node made anywhere else, such as on a volume, would appear outside the container.
func (d *Dev) classify(thread string) error {
	var hostDev unix.Stat_t
	if err := unix.Stat("/dev", &hostDev); err != nil {
		return fmt.Errorf("stat /dev: %w", err)
	}
	if d.hosts = hostDev.Dev == d.filesystem; d.hosts {
		return nil
	}
	onHost, err := d.mountsIn("/proc/self/mountinfo")
	if err != nil {
		return err
	}
	inside, err := d.mountsIn(thread + "/mountinfo")
	if err != nil {
		return err
	}
	isDev := func(m *mountinfo.Info) bool { return m.Mountpoint == "/dev" && m.FSType == "tmpfs" }
	if !slices.ContainsFunc(inside, isDev) || len(onHost) > 0 {
		return api.Errorf(api.ErrUnsupported, "the container's /dev is not a tmpfs of its own: remove the volume that is mounted at /dev, and run the pod with runc or crun")
	}
	// Only now is it known that statfs cannot hang. It tells of the very mount that we hold, of several stacked ones.
	var stat unix.Statfs_t
	if err := unix.Fstatfs(int(d.dir.Fd()), &stat); err != nil {
		return fmt.Errorf("look at the container's /dev: %w", err)
	}
	if stat.Flags&unix.ST_NODEV != 0 {
		return api.Errorf(api.ErrUnsupported, "the container's /dev is mounted nodev, so no device in it would open: restart the container")
	}
	return nil
}

func (d *Dev) mountsIn(table string) ([]*mountinfo.Info, error) {
	f, err := os.Open(table)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return mountinfo.GetMountsFromReader(f, func(m *mountinfo.Info) (skip, stop bool) {
		return unix.Mkdev(uint32(m.Major), uint32(m.Minor)) != d.filesystem, false
	})
}

// openEntry returns a handle to what is at name in dir, be it a symlink or a FIFO, without opening the file itself.
func openEntry(dir *os.File, name string) (*os.File, *unix.Statx_t, error) {
	fd, err := unix.Openat(int(dir.Fd()), name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	entry := os.NewFile(uintptr(fd), name)
	var stat unix.Statx_t
	if err := unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE|unix.STATX_MODE, &stat); err != nil {
		entry.Close()
		return nil, nil, err
	}
	return entry, &stat, nil
}

func filesystemOf(stat *unix.Statx_t) uint64 { return unix.Mkdev(stat.Dev_major, stat.Dev_minor) }
