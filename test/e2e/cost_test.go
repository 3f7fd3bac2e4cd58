package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/observe/chargeback"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// These scenarios add up GPU-hours from nothing but the daemon's log. A node that vanishes is in the tests of
// package chargeback, because an interim record takes minutes to appear.

func journalHasTheGPUHoursByTeam(s *scene) {
	since := time.Now()
	s.chooseLabels()
	drained, stays := s.drainOneTeamAndAttachAnother()
	start := s.stop(testnode.Daemon)
	s.wantHoursInLog(s.Journal(since), drained, stays)
	start()
	s.AwaitReady()
	s.ctl("detach", "--id", stays.ID)
}

func podLogHasTheGPUHoursByTeam(s *scene) {
	s.installChartBesideTheUnit("config.chargeback.labels={team,example.com/cost-center}", "grafanaDashboard.enabled=true")
	s.Exec("systemctl", "stop", testnode.Daemon)
	s.AwaitReady()
	s.awaitPodLog("msg=serving")
	pod, err := s.DaemonPod()
	s.must(err)
	var log strings.Builder
	collector := s.Command("timeout", fmt.Sprint(5*testnode.Patience.Seconds()),
		"kubectl", "logs", "--follow", "--timestamps", "--namespace", testnode.SystemNamespace, pod.Name)
	collector.Stdout, collector.Stderr = &log, &log
	s.must(collector.Start())
	s.wantText(s.kubectl("get", "configmaps", "--selector", "grafana_dashboard=1", "--output", "yaml").Stdout, "GPU-hours by team")

	drained, stays := s.drainOneTeamAndAttachAnother()
	s.Exec("kubectl", "label", "node", s.Node.Name, "gpuhotplug.io/daemonset=false")
	if err := collector.Wait(); err != nil {
		s.Fatalf("kubectl logs: %v: %s", err, &log)
	}
	s.wantHoursInLog(log.String(), drained, stays)
	s.Exec("systemctl", "start", testnode.Daemon)
	s.AwaitReady()
	s.ctl("detach", "--id", stays.ID)
}

// useForASecond attaches a GPU to a new pod, and waits until its record would not be empty.
func (s *scene) useForASecond(team string) api.Attachment {
	s.Helper()
	a := s.attach(s.pod(team, inTeam(team)))[0]
	s.awaitSlaveRunning(a)
	s.Await("the attachment is a second old", func() error {
		if time.Since(a.AttachedAt) < time.Second {
			return errors.New("it is younger")
		}
		return nil
	})
	return a
}

func (s *scene) drainOneTeamAndAttachAnother() (drained chargeback.Record, stays api.Attachment) {
	s.Helper()
	a := s.useForASecond("vision")
	s.Exec("kubectl", "label", "--overwrite", "pod", a.Pod, "team=too-late")
	uncordon := s.cordon()
	s.drain("--force", "--ignore-daemonsets")
	s.awaitAllFree()
	uncordon()
	// The pod and its slave pod are evicted together, so the record can have either reason.
	s.must(json.Unmarshal([]byte(s.Sh(`grep --no-filename "$1" "$2"/chargeback/*.jsonl`, a.ID, stateDir)), &drained))
	if want := api.NewLabels(map[string]string{"team": "vision", "example.com/cost-center": "42"}); drained.Labels != want {
		s.Errorf("got %+v, want the labels %v", drained, want)
	}
	return drained, s.useForASecond("speech")
}

// wantHoursInLog runs the manual's command on the log.
func (s *scene) wantHoursInLog(log string, drained chargeback.Record, stays api.Attachment) {
	s.Helper()
	s.WriteFile("/tmp/gpuhotplugd.log", log)
	var teams []struct {
		Team  string
		Hours float64
	}
	s.must(json.Unmarshal([]byte(s.Sh("cd /tmp; "+s.block("docs/cost.md", "## GPU-hours by team"))), &teams))
	if len(teams) != 2 || teams[0].Team != "speech" || teams[0].Hours <= 0 || teams[0].Hours > time.Since(stays.AttachedAt).Hours() ||
		teams[1].Team != "vision" || int64(math.Round(teams[1].Hours*3600)) != drained.Seconds {
		s.Errorf("got %+v, want speech's time so far and %d s for vision, from\n%s", teams, drained.Seconds, log)
	}
}
