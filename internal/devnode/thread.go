package devnode

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// onSpareThread runs work on a thread that ends with it, so that work may change its namespaces, umask and identity.
func onSpareThread(work func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// Go never ends the first thread, and /proc/self shows that one's mounts. While we hold it, nobody else gets it.
			defer runtime.UnlockOSThread()
			done <- onSpareThread(work)
		} else if err := unix.Unshare(unix.CLONE_FS); err != nil {
			done <- err
		} else {
			done <- work()
		}
	}()
	return <-done
}

// asOwner runs a call that creates a file in d. The tmpfs of a user namespace takes none from the host's root,
// whom it has no number for.
func (d *Dev) asOwner(create func() error) error {
	if d.namespace == nil {
		return create()
	}
	var owner unix.Stat_t
	if err := unix.Fstat(int(d.dir.Fd()), &owner); err != nil {
		return err
	}
	return onSpareThread(func() error {
		if err := unix.Setfsgid(int(owner.Gid)); err != nil {
			return err
		}
		if err := unix.Setfsuid(int(owner.Uid)); err != nil {
			return err
		}
		return create()
	})
}
