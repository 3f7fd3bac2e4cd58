package e2e

import (
	"errors"
	"strconv"
	"strings"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// These scenarios install the chart on a node that has the package, in a cluster whose objects come from setup.

// installChartBesideTheUnit installs the release until the scenario ends, after which the unit runs again.
func (s *scene) installChartBesideTheUnit(values ...string) {
	s.ImportImage()
	s.Exec("kubectl", "label", "--overwrite", "node", s.Node.Name, testnode.GPUNodeLabel)
	s.SetChart(values...)
	s.Cleanup(func() {
		s.Exec("helm", "uninstall", testnode.Release, "--namespace", testnode.SystemNamespace)
		s.Exec("kubectl", "label", "node", s.Node.Name, "gpuhotplug.io/daemonset-")
		s.awaitNoDaemonPod()
		s.Exec("systemctl", "enable", "--now", testnode.Daemon)
		s.AwaitReady()
	})
}

func nodeMovesToTheChartAndBack(s *scene) {
	c := s.pod("target", withGlibc)
	a := s.attach(c, "--ttl=1h")[0]
	h, hadNoGap := s.hold(c, "hold", device(a)), s.watch(c, device(a))
	wantServed := func() {
		s.Helper()
		s.AwaitReady()
		s.wantOnly(c, a)
		s.must(s.cudaSees(c, 1))
		s.wantAlive(h)
	}

	s.installChartBesideTheUnit()
	s.awaitPodLog("stop it with `systemctl disable --now gpuhotplugd`")
	pod, err := s.DaemonPod()
	s.must(err)
	s.wantText(s.kubectl("exec", pod.Name, "--", "gpuhotplug-launcher", "ready").String(), "exit 1", "another gpuhotplugd")

	s.runDocumented("docs/helm.md", "### From the package to the chart")
	s.AwaitDaemonPod()
	wantServed()
	s.detach(c, "--gpu", s.attach(c)[0].GPU.UUID)

	if out := s.Try("systemctl", "start", testnode.Daemon); out.Exit == 0 {
		s.Fatal("the unit has started beside the pod")
	}
	s.awaitJournal(s.stage.journalRead, "keep the Helm chart's pod "+pod.Name+" off this node")

	// Another socket and state directory do not let the unit start either.
	undo := s.editConfig("socket = '/run/other/other.sock'\nstate_dir = '/var/lib/other'")
	s.Exec("systemctl", "stop", testnode.Daemon)
	if out := s.Try("systemctl", "start", testnode.Daemon); out.Exit == 0 {
		s.Fatal("the unit has started beside the pod, with other paths")
	}
	s.Exec("systemctl", "stop", testnode.Daemon)
	undo()

	s.runDocumented("docs/helm.md", "### From the chart to the package")
	s.awaitNoDaemonPod()
	wantServed()
	hadNoGap()
	s.detach(c, "--force")
}

// The daemon is suspended while it has a container frozen. Every process in the pod's cgroup is then killed, and no
// daemon follows.
func killedPodLeavesNoContainerFrozen(s *scene) {
	const suspend = `while read -r state <"$1/freezer.state" && [ "$state" = THAWED ]; do :; done; kill -s STOP "$2"`
	s.installChartBesideTheUnit()
	s.Exec("systemctl", "stop", testnode.Daemon)
	pod, c := s.AwaitDaemonPod(), s.pod("target")
	pid := s.Exec("pgrep", "--oldest", "--parent", strconv.Itoa(pod.PID), "--full", "kubeconfig$")
	s.Await("the daemon is suspended while the container is frozen", func() error {
		suspended := make(chan testnode.Output, 1)
		go func() { suspended <- s.Try("timeout", "5", "sh", "-c", suspend, "sh", s.cgroupOf(c, "freezer"), pid) }()
		answer := s.background("attach", c.Target())
		if out := <-suspended; out.Exit == 0 && s.thawed(c) != nil && s.Exec("ls", "/run/gpuhotplug/frozen") != "" {
			return nil
		}
		s.Exec("kill", "-s", "CONT", pid)
		answer()
		s.detach(c)
		return errors.New("the daemon was faster")
	})

	resumeKubelet := s.hang("kubelet")
	processes := lines(s.Exec("cat", s.cgroupOf(pod, "devices")+"/cgroup.procs"))
	s.Sh(`kill -s STOP ` + strings.Join(processes, " ") + ` || true; kill -s KILL ` + strings.Join(processes, " ") + ` || true`)
	s.Await("the container is thawed", func() error { return s.thawed(c) })
	resumeKubelet()

	s.AwaitReady()
	s.Await("the interrupted attach is undone", func() error {
		s.Ctl("detach", c.Target())
		return s.accounting()
	})
}
