package rootfs

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/cyphar/filepath-securejoin/pathrs-lite"
	"golang.org/x/sys/unix"
)

// link is a symlink to the store, in a folder that is open.
type link struct {
	folder       int
	name, target string
}

// eachLink opens each folder once, and passes over one that open returns nil for.
// A link that fails does not keep the others from being made or removed.
func (x *index) eachLink(open func(folder string) (*os.File, error), visit func(link) error) (first error) {
	folders := map[string]*os.File{}
	for _, name := range slices.Sorted(maps.Keys(x.Links)) {
		folder := path.Dir(name)
		dir, seen := folders[folder]
		if !seen {
			var err error
			if dir, err = open(folder); err != nil && first == nil {
				first = fmt.Errorf("open %.200q: %w", folder, withoutPath(err))
			}
			if folders[folder] = dir; dir != nil {
				defer dir.Close()
			}
		}
		if dir == nil {
			continue
		}
		if err := visit(link{folder: int(dir.Fd()), name: path.Base(name), target: store + "/" + x.Links[name]}); err != nil && first == nil {
			first = fmt.Errorf("link %.200q: %w", name, err)
		}
	}
	return first
}

// withoutPath drops the text of an error, in which paths that the container chose stand unquoted.
func withoutPath(err error) error {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno
	}
	return fmt.Errorf("%.200q", err.Error())
}

// look reports whether something has the link's name, and where it leads if it is a link of ours.
func (l link) look() (taken bool, ours string) {
	buffer := make([]byte, 512)
	length, err := unix.Readlinkat(l.folder, l.name, buffer)
	if err == nil && strings.HasPrefix(string(buffer[:length]), store+"/") {
		ours = string(buffer[:length])
	}
	return !errors.Is(err, unix.ENOENT), ours
}

// due is false where the container has a file of its own by that name. A link to another version may have come with the image.
func (l link) due() bool {
	taken, ours := l.look()
	return !taken || ours != "" && ours != l.target
}

func (l link) create() error {
	err := unix.Symlinkat(l.target, l.folder, l.name)
	if errors.Is(err, unix.EEXIST) && l.due() {
		if err = l.remove(); err == nil {
			err = unix.Symlinkat(l.target, l.folder, l.name)
		}
	}
	if errors.Is(err, unix.EEXIST) {
		return nil
	}
	return err
}

// remove can lose a race with the container, which then loses an entry of its own filesystem and no more.
func (l link) remove() error {
	if _, ours := l.look(); ours == "" {
		return nil
	}
	if err := unix.Unlinkat(l.folder, l.name, 0); !errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}

func (x *index) link(layer *os.File) error {
	return x.eachLink(func(folder string) (*os.File, error) { return pathrs.MkdirAllHandle(layer, folder, 0o755) }, link.create)
}

func (x *index) unlink(layer *os.File) error {
	return x.eachLink(func(folder string) (*os.File, error) {
		dir, _ := pathrs.OpenatInRoot(layer, folder+"/.") // a folder that has gone took its links along
		return dir, nil
	}, link.remove)
}

// offVolumes leaves out the links that a volume would hide, and that would so be found missing at every check.
func (r *Root) offVolumes(x *index) *index {
	hidden, links := map[string]bool{}, maps.Clone(x.Links)
	maps.DeleteFunc(links, func(name, _ string) bool {
		folder := path.Dir(name)
		if _, seen := hidden[folder]; !seen {
			hidden[folder] = r.leadsToVolume(folder)
		}
		return hidden[folder]
	})
	return &index{Version: x.Version, Links: links}
}

// lacksLinks looks through the container's own mounts, which costs less than a mount of its layer.
func (r *Root) lacksLinks(x *index) (lacks bool) {
	err := x.eachLink(func(folder string) (*os.File, error) { return pathrs.OpenatInRoot(r.dir, folder+"/.") }, func(l link) error {
		lacks = lacks || l.due()
		return nil
	})
	return lacks || err != nil
}
