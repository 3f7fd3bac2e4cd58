//go:build bench

package fleet

import (
	"net/url"
	"os"
	"strconv"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

const (
	// simulation is this process, with all daemons and kubelets.
	simulation = "simulated nodes"
	otherWork  = "other work on the machine"
)

// cpuReading is the CPU time in seconds that each program had used at some time.
type cpuReading struct {
	at   time.Time
	used map[string]float64
}

func (c *controlPlane) readCPU() cpuReading {
	proc, err := procfs.NewDefaultFS()
	testenv.Must(c.t, err)
	machine, err := proc.Stat()
	testenv.Must(c.t, err)
	all := machine.CPUTotal
	used := map[string]float64{otherWork: all.User + all.Nice + all.System + all.IRQ + all.SoftIRQ}
	read := func(name string, pid int) {
		process, err := proc.Proc(pid)
		testenv.Must(c.t, err)
		stat, err := process.Stat()
		testenv.Must(c.t, err)
		used[name] = stat.CPUTime()
		used[otherWork] -= stat.CPUTime()
	}
	read(simulation, os.Getpid())
	for name, pid := range c.pids {
		read(name, pid)
	}
	return cpuReading{time.Now(), used}
}

func (r cpuReading) coresSince(before cpuReading) map[string]float64 {
	cores := map[string]float64{}
	for name, used := range r.used {
		// The kernel samples the machine's total, which can thus fall short of the sum of its processes.
		cores[name] = max(0, used-before.used[name]) / r.at.Sub(before.at).Seconds()
	}
	return cores
}

// connections counts the API server's established connections from clients.
func (c *controlPlane) connections() int {
	server, err := url.Parse(c.admin.Config().Host)
	testenv.Must(c.t, err)
	proc, err := procfs.NewDefaultFS()
	testenv.Must(c.t, err)
	sockets, err := proc.NetTCP() //nolint:staticcheck // its replacement needs a netlink library
	testenv.Must(c.t, err)
	// The kernel's list can repeat a socket while others come and go.
	seen := map[uint64]bool{}
	for _, socket := range sockets {
		if strconv.FormatUint(socket.LocalPort, 10) == server.Port() && socket.St == unix.BPF_TCP_ESTABLISHED {
			seen[socket.RemPort] = true
		}
	}
	return len(seen)
}
