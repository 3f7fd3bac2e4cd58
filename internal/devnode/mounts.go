package devnode

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"math"
	"os"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// comesFromHost reports whether e is on a filesystem that the host has mounted too. It goes by e's mount where
// the kernel tells that (Linux 5.8), since on overlayfs and btrfs a file's st_dev is not its filesystem's.
func (d *Dev) comesFromHost(e *entry) (bool, error) {
	if d.hosts || e.stat.Mask&unix.STATX_MNT_ID == 0 {
		return mountedOnHost(e.filesystem())
	}
	mounts, err := mountsWhere(d.mounts, func(m *mountinfo.Info) bool { return uint64(m.ID) == e.stat.Mnt_id })
	if len(mounts) == 0 {
		return false, err
	}
	return mountedOnHost(filesystemOf(mounts[0]))
}

func mountedOnHost(filesystem uint64) (bool, error) {
	table, err := os.Open("/proc/self/mountinfo")
	if err != nil {
		return false, err
	}
	defer table.Close()
	return hasMount(table, filesystem, func(*mountinfo.Info) bool { return true })
}

// hasMount reads up to the first mount that fits, and parses only lines with the filesystem's number: a full node has hundreds.
func hasMount(table *os.File, filesystem uint64, fits func(*mountinfo.Info) bool) (bool, error) {
	if _, err := table.Seek(0, io.SeekStart); err != nil {
		return false, err
	}
	number, lines := fmt.Appendf(nil, " %d:%d ", unix.Major(filesystem), unix.Minor(filesystem)), bufio.NewScanner(table)
	lines.Buffer(nil, math.MaxInt) // a tenant chooses how deep its volumes lie, and the kernel bounds that
	for lines.Scan() {
		if !bytes.Contains(lines.Bytes(), number) {
			continue
		}
		found, err := mountsWhere(bytes.NewReader(lines.Bytes()), func(m *mountinfo.Info) bool { return filesystemOf(m) == filesystem && fits(m) })
		if len(found) > 0 || err != nil {
			return err == nil, err
		}
	}
	return false, lines.Err()
}

func mountsWhere(table io.ReadSeeker, keep func(*mountinfo.Info) bool) ([]*mountinfo.Info, error) {
	if _, err := table.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	return mountinfo.GetMountsFromReader(table, func(m *mountinfo.Info) (skip, stop bool) { return !keep(m), false })
}

func filesystemOf(m *mountinfo.Info) uint64 { return unix.Mkdev(uint32(m.Major), uint32(m.Minor)) }
