// Package opath reaches the very file of an O_PATH descriptor, whatever has become of its name.
package opath

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

const labelAttribute = "security.selinux"

// Path leads to f, for calls that take no O_PATH descriptor.
func Path(f *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", f.Fd()) }

// Label returns f's SELinux label, or "".
func Label(f *os.File) string {
	label := make([]byte, 4096)
	length, err := unix.Getxattr(Path(f), labelAttribute, label)
	if err != nil {
		return ""
	}
	return string(label[:length])
}

// SetLabel gives the file at path what [Label] has returned.
func SetLabel(path, label string) error { return unix.Setxattr(path, labelAttribute, []byte(label), 0) }
