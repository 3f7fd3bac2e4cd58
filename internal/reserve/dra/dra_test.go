package dra

import (
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestTheDriverRunsWhileItsSocketAnswers(t *testing.T) {
	dir := testenv.SocketDir(t)
	node := NewNode(nil, dir)
	want := func(when string, runs, hasRun bool) {
		t.Helper()
		if node.DriverRuns() != runs || node.DriverHasRun() != hasRun {
			t.Errorf("%s: the driver runs: %v, and has run: %v", when, node.DriverRuns(), node.DriverHasRun())
		}
	}
	listen := func(driver, socket string) *net.UnixListener {
		must(t, os.MkdirAll(filepath.Join(dir, "plugins", driver), 0o700))
		must(t, os.MkdirAll(filepath.Join(dir, "plugins_registry"), 0o700))
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(dir, "plugins_registry", driver+socket)})
		must(t, err)
		listener.SetUnlinkOnClose(false)
		t.Cleanup(func() { listener.Close() })
		return listener
	}
	want("without plugins", false, false)
	listen("compute-domain.nvidia.com", "-reg.sock")
	want("with another driver", false, false)
	driver := listen("gpu.nvidia.com", "-reg.sock")
	want("with the driver", true, true)
	must(t, driver.Close())
	want("with a stale socket", false, true)
	listen("gpu.nvidia.com", "-uid-reg.sock")
	want("after a rolling update", true, true)
}
