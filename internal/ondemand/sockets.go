package ondemand

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/linux"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podapi"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podfiles"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podsocket"
)

// sockets keeps a socket in the directory of each unit. The units are numbered from 0, and each always has a directory,
// because the kubelet mounts the same path again whenever a container restarts.
type sockets struct {
	dir     podfiles.Dir
	handle  func(unit string) podsocket.Handler
	serving sync.WaitGroup

	mu sync.Mutex
	// units are those that have a socket, and wait is what their wait files should say.
	units []servedUnit
	wait  time.Duration
}

// servedUnit can stop the unit's server, and start another.
type servedUnit struct {
	stop    func()
	restart func() (servedUnit, error)
	// waitWritten says that the unit's wait file is up to date. A full disk must not keep its socket from being served.
	waitWritten bool
}

func (s *sockets) count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.units)
}

// existing returns how many units an earlier run of the daemon has created.
func (s *sockets) existing() (count int) {
	entries, _ := os.ReadDir(filepath.Dir(s.dir.UnitDir("0"))) // The directory exists once the feature has been on.
	for _, entry := range entries {
		if number, err := strconv.Atoi(entry.Name()); err == nil {
			count = max(count, number+1)
		}
	}
	return count
}

// ensure serves at least count units until ctx ends, and keeps their wait files up to date.
func (s *sockets) ensure(ctx context.Context, count int, wait time.Duration) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	changed := wait != s.wait
	s.wait = wait
	for len(s.units) < count && err == nil {
		var served servedUnit
		if served, err = s.serve(ctx, strconv.Itoa(len(s.units))); err == nil {
			s.units = append(s.units, served)
		}
	}
	for unit := range s.units {
		if served := &s.units[unit]; changed || !served.waitWritten {
			failure := writeWait(s.dir.UnitDir(strconv.Itoa(unit)), wait)
			served.waitWritten, err = failure == nil, cmp.Or(err, failure)
		}
	}
	return err
}

// serve needs s.mu.
func (s *sockets) serve(parent context.Context, unit string) (servedUnit, error) {
	dir := s.dir.UnitDir(unit)
	if err := errors.Join(os.MkdirAll(dir, 0o755), os.Chmod(dir, 0o755)); err != nil {
		return servedUnit{}, err
	}
	listener, err := podsocket.Listen(dir)
	if err != nil {
		return servedUnit{}, fmt.Errorf("listen in %s: %w", dir, err)
	}
	ctx, stop := context.WithCancel(parent)
	s.serving.Go(func() { podsocket.Serve(ctx, listener, s.handle(unit)) })
	return servedUnit{stop: stop, restart: func() (servedUnit, error) { return s.serve(parent, unit) }}, nil
}

// writeWait tells the container's clients how long to wait, which they also need to know while the daemon is down.
func writeWait(dir string, wait time.Duration) error {
	return linux.ReplaceFile(filepath.Join(dir, filepath.Base(podapi.WaitFile)), fmt.Appendf(nil, "%d\n", int64(wait.Seconds())), 0o644)
}

// assign returns the mounts for a new container with these units, which are sorted. It gets the socket of the first.
// That unit's directory is replaced, because its earlier pod may have kept a descriptor of it, and could use up the socket's limits.
func (s *sockets) assign(units []string) ([]podfiles.Mount, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(units) == 0 {
		return nil, errors.New("the kubelet has asked for no unit")
	}
	number, err := strconv.Atoi(units[0])
	if err != nil || number < 0 || number >= len(s.units) {
		return nil, fmt.Errorf("%s has no unit %.40q", podapi.Resource, units[0])
	}
	unit := strconv.Itoa(number)
	s.units[number].stop()
	if err := os.RemoveAll(s.dir.UnitDir(unit)); err != nil {
		return nil, err
	}
	served, err := s.units[number].restart()
	if err != nil {
		return nil, err
	}
	served.waitWritten = writeWait(s.dir.UnitDir(unit), s.wait) == nil // The next sync retries, and reports a failure.
	s.units[number] = served
	return s.dir.Mounts(unit), nil
}
