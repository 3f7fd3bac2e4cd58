package e2e

import (
	"os"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// The node's crun is too old to pin its program, so runc's is handed to systemd in the same way.
// The daemon is stopped for each reload, so that it cannot hide a loss by repairing it.
func pinnedProgramSurvivesDaemonReload(s *scene) {
	c := s.pod("target")
	s.handProgramToSystemd(c)
	reload := func() (start func()) {
		start = s.stop(testnode.Daemon)
		s.Exec("systemctl", "daemon-reload")
		s.Exec("systemctl", "set-property", "--runtime", scopeOf(c), "CPUWeight=50")
		return start
	}
	s.wantAccess(c)
	got := s.attach(c, count(2))
	for len(got) > 0 {
		start := reload()
		s.wantAccess(c, got...)
		start()
		s.AwaitReady()
		s.detach(c, "--gpu", got[0].GPU.UUID)
		got = got[1:]
	}
	start := reload()
	s.wantAccess(c)
	start()
	s.AwaitReady()
	s.ForceDeletePod(c.Namespace, c.Pod) // the suite expects a DeviceAllow= list
	s.awaitEnd(c.PID)
}

// handProgramToSystemd leaves the container one device program, which systemd has attached from crun's pin.
func (s *scene) handProgramToSystemd(c testnode.Container) {
	s.Helper()
	pin := "/sys/fs/bpf/crun/" + strings.ReplaceAll(scopeOf(c), ".", "_")
	s.Exec("mkdir", "-p", "/sys/fs/bpf/crun")
	s.Exec("systemctl", "set-property", "--runtime", scopeOf(c), "DevicePolicy=auto", "DeviceAllow=")
	dir, err := os.Open(s.Path(s.cgroupOf(c, "devices")))
	s.must(err)
	defer dir.Close()
	attached, err := link.QueryPrograms(link.QueryOptions{Target: int(dir.Fd()), Attach: ebpf.AttachCGroupDevice})
	s.must(err)
	for _, p := range attached.Programs {
		program, err := ebpf.NewProgramFromID(p.ID)
		s.must(err)
		defer program.Close()
		info, err := program.Info()
		s.must(err)
		if info.Name != "sd_devices" {
			s.must(program.Pin(s.Path(pin)))
		}
		s.must(link.RawDetachProgram(link.RawDetachProgramOptions{Target: int(dir.Fd()), Program: program, Attach: ebpf.AttachCGroupDevice}))
	}
	// Over D-Bus this property can be set only when the unit is made.
	s.Sh(`mkdir "$1"; printf '[Scope]\nBPFProgram=device:%s\n' "$2" >"$1/pin.conf"; systemctl daemon-reload`, "/run/systemd/system/"+scopeOf(c)+".d", pin)
}
