package devnode

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/internal/opath"
)

// restricts reports whether e is ours to change, and lacks one of the permissions or the container's label.
func (d *Dev) restricts(e *entry, permissions uint16) bool {
	return d.owns(e) && (e.stat.Mode&permissions != permissions || d.missingLabel(e.File) != "")
}

// mend makes up for the umask and for SELinux's defaults. It goes through the handle, since the name may be a symlink by now.
func (d *Dev) mend(e *entry, permissions uint16) error {
	if !d.owns(e) {
		return nil
	}
	if e.stat.Mode&permissions != permissions {
		if err := unix.Chmod(opath.Path(e.File), uint32(e.stat.Mode&^unix.S_IFMT|permissions)); err != nil {
			return err
		}
	}
	return d.relabel(e.File)
}

// relabel gives f the container's mount label. Where /dev is mounted with context=, its files have that already.
func (d *Dev) relabel(f *os.File) error {
	if label := d.missingLabel(f); label != "" {
		return opath.SetLabel(opath.Path(f), label)
	}
	return nil
}

// missingLabel returns the label of the container's /dev, unless f has it.
func (d *Dev) missingLabel(f *os.File) string {
	if label := opath.Label(d.dir); label != "" && label != opath.Label(f) {
		return label
	}
	return ""
}
