package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Group is one cgroup. It may have ceased to exist.
type Group struct {
	h    Hierarchy
	Path string
}

// Parent returns the cgroup above. That of a container is its pod's.
func (g Group) Parent() Group { return g.h.Group(path.Dir(g.Path)) }

// Contains reports whether other is g or lies below it.
func (g Group) Contains(other Group) bool {
	return other.Path == g.Path || strings.HasPrefix(other.Path, strings.TrimSuffix(g.Path, "/")+"/")
}

// Procs returns the processes in g and below it, each with its cgroup.
func (g Group) Procs() (map[int]Group, error) {
	procs := map[int]Group{}
	err := g.walk(func(below Group) error {
		// A threaded cgroup lists no processes: they count in the cgroup above it.
		if err := below.ownProcs(procs); !errors.Is(err, unix.EOPNOTSUPP) {
			return err
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("list processes of cgroup %s: %w", g.Path, err)
	}
	return procs, nil
}

// walk visits g and the cgroups below it, each before its children are listed. It passes over those that end meanwhile.
func (g Group) walk(visit func(Group) error) error {
	top := g.dir("devices")
	return filepath.WalkDir(top, func(dir string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			err = visit(g.h.Group(g.Path + strings.TrimPrefix(dir, top)))
		}
		if vanished(err) {
			return nil
		}
		return err
	})
}

func (g Group) ownProcs(into map[int]Group) error {
	list, err := os.ReadFile(filepath.Join(g.dir("devices"), "cgroup.procs"))
	if err != nil {
		return err
	}
	for field := range strings.FieldsSeq(string(list)) {
		pid, err := strconv.Atoi(field)
		if err != nil {
			return err
		}
		if pid != 0 { // 0 stands for a process outside our PID namespace
			into[pid] = g
		}
	}
	return nil
}

// dir returns g's folder. On v1 runtimes give a container the same path under every controller.
func (g Group) dir(controller string) string {
	if g.h.V2 {
		controller = ""
	}
	return filepath.Join(g.h.Root, controller, g.Path)
}

func (g Group) exists() bool {
	_, err := os.Stat(g.dir("devices"))
	return !vanished(err)
}

// vanished reports whether err comes from a cgroup or process that ended under our hands.
func vanished(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ESRCH)
}

// writeFile writes to a control file, which it never creates.
func writeFile(name, text string) error {
	f, err := os.OpenFile(name, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(text)
	return errors.Join(err, f.Close())
}
