package cgroup

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"
)

const (
	// freezeWait bounds the wait for tasks in uninterruptible sleep. They stop before they run their own code again.
	freezeWait = 500 * time.Millisecond
	freezePoll = time.Millisecond
)

// freezer is the control file of a hierarchy's freezer, and what it takes.
type freezer struct {
	file, frozen, thawed string
	// asked reads 1 when this very cgroup was told to freeze. One that stands still only for
	// the sake of an ancestor can run again at any moment.
	asked string
}

func (g Group) freezer() freezer {
	if g.h.V2 {
		file := filepath.Join(g.dir(""), "cgroup.freeze")
		return freezer{file, "1", "0", file}
	}
	dir := g.dir("freezer")
	return freezer{filepath.Join(dir, "freezer.state"), "FROZEN", "THAWED", filepath.Join(dir, "freezer.self_freezing")}
}

// WhileFrozen runs work while the processes of g stand still. They run again when work returns or ctx ends,
// whichever is first. A cgroup that someone else has frozen stays frozen.
func (g Group) WhileFrozen(ctx context.Context, work func() error) (err error) {
	f := g.freezer()
	asked, err := os.ReadFile(f.asked)
	if vanished(err) || err == nil && strings.TrimSpace(string(asked)) != "0" {
		return work()
	} else if err != nil {
		return fmt.Errorf("freeze cgroup %s: %w", g.Path, err)
	}

	mark, err := g.mark()
	if err != nil {
		return fmt.Errorf("freeze cgroup %s: %w", g.Path, err)
	}
	thaw := sync.OnceValue(func() error { return g.thaw(mark) })
	defer func() { err = errors.Join(err, thaw()) }()
	if err := writeFile(f.file, f.frozen); err != nil && !vanished(err) {
		return fmt.Errorf("freeze cgroup %s: %w", g.Path, err)
	}
	defer context.AfterFunc(ctx, func() { _ = thaw() })() // the deferred call reports the error
	for start := time.Now(); !g.standsStill() && time.Since(start) < freezeWait; {
		time.Sleep(freezePoll)
	}
	return work()
}

func (g Group) standsStill() bool {
	file, want := g.freezer().file, "FROZEN"
	if g.h.V2 {
		file, want = filepath.Join(g.dir(""), "cgroup.events"), "frozen 1"
	}
	state, err := os.ReadFile(file)
	return err != nil || strings.Contains(string(state), want)
}

// mark notes that we are about to freeze g. The note is a symlink, which appears whole or not at all.
func (g Group) mark() (string, error) {
	if err := os.MkdirAll(g.h.Marks, 0o700); err != nil {
		return "", err
	}
	mark := filepath.Join(g.h.Marks, rand.Text())
	return mark, os.Symlink(g.Path, mark)
}

func (g Group) thaw(mark string) error {
	f := g.freezer()
	if err := writeFile(f.file, f.thawed); err != nil && !vanished(err) {
		return fmt.Errorf("thaw cgroup %s: %w", g.Path, err)
	}
	if err := os.Remove(mark); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Thaw lets the cgroups run again that a killed daemon left frozen.
func (h Hierarchy) Thaw() error {
	marks, err := os.ReadDir(h.Marks)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range marks {
		mark := filepath.Join(h.Marks, entry.Name())
		path, failure := os.Readlink(mark)
		if failure == nil {
			failure = h.Group(path).thaw(mark)
		}
		err = errors.Join(err, failure)
	}
	return err
}
