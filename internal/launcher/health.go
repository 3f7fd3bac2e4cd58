package launcher

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/linux"
)

// The daemon reports to the launcher with systemd's notification protocol. The launcher keeps the reports in two files,
// which the probes read. A probe therefore never mistakes another daemon on the node's socket for this pod's.

const (
	statusFile, watchdogFile = "status", "watchdog"
	// watchdogTimeout is that of the systemd unit.
	watchdogTimeout = 2 * time.Minute
	// servingStatus starts the daemon's status while it has all its dependencies.
	servingStatus = "Serving"
	notRunning    = "gpuhotplugd is not running"
)

// healthListener receives the notifications of one run of the daemon.
type healthListener struct {
	dir, socket string
	conn        *net.UnixConn
	done        chan struct{}
	// started is true once the daemon serves requests.
	started atomic.Bool
}

func listenForHealth(dir string, log *slog.Logger) (*healthListener, error) {
	h := &healthListener{dir: dir, socket: filepath.Join(dir, "notify"), done: make(chan struct{})}
	_ = os.Remove(h.socket) // Listening fails if an earlier socket is still there.
	if err := errors.Join(h.write(statusFile, notRunning), h.write(watchdogFile, "")); err != nil {
		return nil, err
	}
	var err error
	if h.conn, err = net.ListenUnixgram("unixgram", &net.UnixAddr{Name: h.socket}); err != nil {
		return nil, err
	}
	go h.receive(log)
	return h, nil
}

func (h *healthListener) receive(log *slog.Logger) {
	defer close(h.done)
	last := notRunning
	for message := make([]byte, 4096); ; {
		n, err := h.conn.Read(message)
		if err != nil {
			return
		}
		for line := range strings.SplitSeq(string(message[:n]), "\n") {
			switch key, value, _ := strings.Cut(line, "="); {
			case key == "READY":
				h.started.Store(true)
			case key == "WATCHDOG":
				err = h.write(watchdogFile, "")
			case key == "STATUS" && value != last:
				if h.started.Load() && (!isServing(value) || !isServing(last)) {
					log.Info("the status has changed", "status", value)
				}
				last, err = value, h.write(statusFile, value)
			}
			if err != nil {
				log.Error("the probes may be wrong", "error", err)
			}
		}
	}
}

func (h *healthListener) close() {
	_ = h.conn.Close()
	<-h.done
	_ = h.write(statusFile, notRunning) // The next run writes it again, and reports a failure.
}

// write replaces a file by a rename, so that a probe never reads half of it.
func (h *healthListener) write(name, text string) error {
	return linux.ReplaceFile(filepath.Join(h.dir, name), []byte(text), 0o600)
}

func isServing(status string) bool { return strings.HasPrefix(status, servingStatus) }

// Ready returns what the daemon is waiting for, or nil if it can serve requests.
func Ready() error { return ready(runDir) }

func ready(dir string) error {
	status, err := os.ReadFile(filepath.Join(dir, statusFile))
	if err != nil || isServing(string(status)) {
		return err
	}
	return errors.New(string(status))
}

// Live fails if the daemon's own loops have stopped making progress. A dependency that is down does not count.
func Live() error { return live(runDir, time.Now()) }

func live(dir string, now time.Time) error {
	file, err := os.Stat(filepath.Join(dir, watchdogFile))
	if err != nil {
		return err
	}
	if silence := now.Sub(file.ModTime()); silence > watchdogTimeout {
		return fmt.Errorf("gpuhotplugd has made no progress for %v", silence.Round(time.Second))
	}
	return nil
}
