package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// This file injects faults into the node. A fault that a scenario does not undo is undone when the scenario ends.

const standIn = "/etc/nvml-standin/"

// untilEnd wraps undo so that it runs exactly once: when it is called, or else when the scenario ends.
func (s *scene) untilEnd(undo func()) func() {
	once := sync.OnceFunc(undo)
	s.Cleanup(once)
	return once
}

func (s *scene) stop(unit string) (start func()) {
	s.Helper()
	s.Exec("systemctl", "stop", unit)
	return s.untilEnd(func() { s.Exec("systemctl", "start", unit) })
}

func (s *scene) hang(unit string) (resume func()) {
	s.Helper()
	s.Signal(unit, "STOP")
	return s.untilEnd(func() { s.Signal(unit, "CONT") })
}

// tellDriver replaces the contents of one of the stand-in driver's files. undo empties the file.
func (s *scene) tellDriver(file string, lines ...string) (undo func()) {
	s.Helper()
	s.WriteFile(standIn+file, strings.Join(lines, "\n")+"\n")
	return s.untilEnd(func() { s.WriteFile(standIn+file, "") })
}

// dropOffTheBus simulates a GPU that has fallen off the bus: the driver reports it as lost, and its PCI configuration
// reads as all ones.
func (s *scene) dropOffTheBus(gpu api.GPU) (undo func()) {
	s.Helper()
	const devices = "/sys/bus/pci/devices"
	address := strings.ToLower(strings.TrimPrefix(gpu.BusID, "0000"))
	s.Sh(`mount -t tmpfs pci "$1"; mkdir "$1/$2"; printf '\377\377\377\377' >"$1/$2/config"`, devices, address)
	clearFault := s.tellDriver("faults", "* "+gpu.UUID+" lost")
	return s.untilEnd(func() {
		clearFault()
		s.Exec("umount", "--lazy", devices)
	})
}

func (s *scene) daemonPID() string {
	s.Helper()
	return s.Exec("systemctl", "show", "--property", "MainPID", "--value", testnode.Daemon)
}

// killDaemon kills the daemon, and waits until systemd has restarted it.
func (s *scene) killDaemon() {
	s.Helper()
	pid := s.daemonPID()
	s.Exec("sh", "-c", "kill -9 "+pid)
	s.awaitDaemonAfter(pid)
}

func (s *scene) awaitDaemonAfter(pid string) {
	s.Helper()
	s.Await("systemd has restarted the daemon", func() error {
		if _, err := os.Stat(s.Path("/proc/" + pid)); err == nil {
			return errors.New("the old process still exists")
		}
		_, err := s.list()
		return err
	})
}

// kill kills a process on the node, and waits until it has exited.
func (s *scene) kill(pid int) {
	s.Helper()
	s.Sh(`kill -9 "$1"`, strconv.Itoa(pid))
	s.awaitEnd(pid)
}

func (s *scene) awaitEnd(pid int) {
	s.Helper()
	s.Await(fmt.Sprintf("process %d has ended", pid), func() error {
		if s.Alive(pid) {
			return errors.New("the process is still running")
		}
		return nil
	})
}

// awaitService waits until an attach to the container succeeds again, detaches the GPUs, and returns how long it
// waited.
func (s *scene) awaitService(c testnode.Container, gpus int) time.Duration {
	s.Helper()
	var answer testnode.Answer
	took := s.Await("an attach works again", func() error {
		var node corev1.Node
		if err := s.API(http.MethodGet, "/api/v1/nodes/"+s.Node.Name, nil, &node); err != nil {
			return err
		}
		devices, err := s.Allocatable()
		if err != nil {
			return err
		}
		if allocatable := devices[string(testnode.GPUResource)]; allocatable != int64(s.GPUs) || len(node.Spec.Taints) > 0 {
			return fmt.Errorf("the node has %d allocatable GPUs and the taints %v", allocatable, node.Spec.Taints)
		}
		if answer = s.Ctl("attach", c.Target(), count(gpus)); answer.Error != nil {
			return answer.Error
		}
		return nil
	})
	s.wantAccess(c, answer.Attachments...)
	s.detach(c)
	return took
}
