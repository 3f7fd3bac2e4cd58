package devnode

import (
	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/internal/thread"
)

// asOwner runs a call that creates a file in d.
func (d *Dev) asOwner(create func() error) error {
	if d.namespace == nil {
		return create()
	}
	var owner unix.Stat_t
	if err := unix.Fstat(int(d.dir.Fd()), &owner); err != nil {
		return err
	}
	return thread.As(owner.Uid, owner.Gid, create)
}
