//go:build bench

package fleet

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// installed returns the directory in which `test/node/install --fleet` has put a part.
func installed(t *testing.T, part string) string {
	dir, err := exec.Command("bash", "-c", `. ../node/lib/common.sh && installed "$0" && part_dir "$0"`, part).Output()
	if err != nil {
		t.Fatalf("%s is not installed (%v): run `make bench-fleet`", part, err)
	}
	return strings.TrimSpace(string(dir))
}

// start runs a program of an installed part until the test ends.
func (c *controlPlane) start(part, program string, args ...string) {
	log, err := os.Create(filepath.Join(c.logs, program+".log"))
	testenv.Must(c.t, err)
	defer log.Close()
	cmd := exec.Command(filepath.Join(installed(c.t, part), "bin", program), args...)
	// With a home of its own, the program finds none of the user's clusters or settings.
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = c.dir, []string{"HOME=" + c.dir}, log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	testenv.Must(c.t, cmd.Start())
	c.pids[program] = cmd.Process.Pid
	c.t.Cleanup(func() {
		_ = cmd.Process.Kill() // the exit status says whether it was still running
		if _ = cmd.Wait(); cmd.ProcessState.Exited() {
			c.t.Errorf("%s ended early with %v: see %s", program, cmd.ProcessState, log.Name())
		}
	})
}

// freePorts returns distinct ports of the loopback address on which nothing listens.
func freePorts(t *testing.T, count int) (ports []string) {
	for range count {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		testenv.Must(t, err)
		defer listener.Close()
		ports = append(ports, strconv.Itoa(listener.Addr().(*net.TCPAddr).Port))
	}
	return ports
}
