package devnode

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// mount is a line of mountinfo. Its point is escaped as the kernel writes it.
type mount struct{ point, fstype string }

// mountsOf returns the mounts of one filesystem.
func mountsOf(filesystem uint64, table string) ([]mount, error) {
	f, err := os.Open(table)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	number := fmt.Sprintf("%d:%d", unix.Major(filesystem), unix.Minor(filesystem))
	var mounts []mount
	// No Scanner: by moving the folder behind a subPath mount, any tenant can make a line of the host's table as long as it likes.
	for lines := bufio.NewReader(f); ; {
		line, err := lines.ReadString('\n')
		if errors.Is(err, io.EOF) {
			return mounts, nil
		} else if err != nil {
			return nil, err
		}
		if m, ok := parseMount(line, number); ok {
			mounts = append(mounts, m)
		}
	}
}

// parseMount reports false for a mount of another filesystem than the one with this "major:minor".
func parseMount(line, number string) (mount, bool) {
	const fixed = 6 // ID, parent, number, root, point, options; then optional fields, "-" and the type
	fields := strings.Split(line, " ")
	if len(fields) < fixed || fields[2] != number {
		return mount{}, false
	}
	m, rest := mount{point: fields[4]}, fields[fixed:]
	if i := slices.Index(rest, "-"); i >= 0 && i+1 < len(rest) {
		m.fstype = rest[i+1]
	}
	return m, true
}
