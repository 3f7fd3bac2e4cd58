package e2e

import (
	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

func daemonWaitsForSetup(s *scene) {
	c := s.pod("target")
	s.Exec("systemctl", "enable", "--now", testnode.Daemon)
	pid := s.daemonPID()
	s.wantUnready("api-server", "gpuhotplugctl setup")
	s.wantError(s.Ctl("attach", c.Target()), api.ErrUnavailable, "gpuhotplugctl setup")

	s.Setup()
	s.measured("ready after setup", s.AwaitReady())
	s.wantOnly(c, s.attach(c)...)
	s.detach(c)
	s.must(equal("the daemon's PID", []string{s.daemonPID()}, []string{pid}))
}

func adminKubeconfigIsRefused(s *scene) {
	const credential = testnode.Credential
	c := s.pod("target")
	s.must(equal("the credential's mode", lines(s.Exec("stat", "--format", "%a", credential)), []string{"600"}))
	s.wantText(s.Try("kubectl", "--kubeconfig", credential, "get", "secrets", "--all-namespaces").Stderr, "Forbidden")

	s.Exec("cp", testnode.AdminKubeconfig, credential)
	setUpAgain := s.untilEnd(s.Setup)
	s.Exec("systemctl", "restart", testnode.Daemon)
	s.wantUnready("api-server", "administrator")
	s.wantError(s.Ctl("attach", c.Target()), api.ErrDenied, "administrator", "gpuhotplugctl setup")
	s.wantOnly(c)

	setUpAgain()
	s.AwaitReady()
}

func stoppedDaemonLeavesWorkloadsAlone(s *scene) {
	s.wantUndisturbedBy(func() {
		start := s.stop(testnode.Daemon)
		s.checkResident()
		start()
		s.AwaitReady()
		s.killDaemon()
	})
}

func upgradeLeavesWorkloadsAlone(s *scene) {
	later, pid := s.laterPackage(), s.daemonPID()
	s.wantUndisturbedBy(func() { s.Exec("dpkg", "--force-confold", "--install", later) })
	if s.daemonPID() == pid {
		s.Error("the old daemon still runs")
	}
}

func secondDaemonExits(s *scene) {
	identity := func() []string {
		return []string{s.daemonPID(), s.Exec("stat", "--format", "%i %y", api.DefaultSocket)}
	}
	before := identity()
	for _, args := range [][]string{{"gpuhotplugd"}, {"gpuhotplugd", "--socket", "/run/second/second.sock"}} {
		out := s.Try(args...)
		if out.Exit != 1 {
			s.Errorf("%q: %v, want exit 1", args, out)
		}
		s.wantText(out.Stderr, "another gpuhotplugd")
	}
	s.must(equal("the first daemon and its socket", identity(), before))
	s.Exec("gpuhotplugctl", "status")
}
