package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

func inTeam(team string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		pod.Labels = map[string]string{"team": team, "example.com/cost-center": "42", "not-chosen": "x"}
	}
}

// chooseLabels reloads the daemon with metrics and chargeback labels, until the scenario ends.
func (s *scene) chooseLabels() {
	s.Helper()
	s.Cleanup(func() { s.Exec("systemctl", "reload", testnode.Daemon) })
	s.editConfig("metrics_address = '" + metricsPort + "'\n[chargeback]\nlabels = ['team', 'example.com/cost-center']")
	s.Exec("systemctl", "reload", testnode.Daemon)
	s.awaitSeries("attachments{")
}

// monitoredNode has the teams vision, with two idle GPUs, and speech, with a busy one. The resident pod is idle, and has no team.
type monitoredNode struct {
	*scene
	dashboard            *dashboard
	vision, speech, late testnode.Container
	idle                 []api.Attachment
	started              time.Time
}

// The stages share one Prometheus, because a new one takes seconds to make its first scrape.
func dashboardAndAlertsFollowTheNode(s *scene) {
	m := monitoredNode{scene: s, dashboard: s.openDashboard(), started: time.Now()}
	s.chooseLabels()
	vision, speech, late := s.create("vision", inTeam("vision")), s.create("speech", inTeam("speech")), s.create("late", inTeam("vision"))
	m.vision, m.speech, m.late = s.AwaitPod(vision), s.AwaitPod(speech), s.AwaitPod(late)
	m.idle = s.attach(m.vision, count(2))
	s.tellDriver("jobs", s.attach(m.speech)[0].GPU.UUID+" 1 80 1024 running")
	s.startPrometheus()
	s.awaitAlerts()

	m.checkWaits()
	m.checkUse()
	m.checkFaults()
	m.dashboard.wantAllChecked()
}

// gpuHours bounds what some GPUs can have used during the scenario. The margin is for the extrapolation of increase().
func (m monitoredNode) gpuHours(gpus float64) bounds {
	return upTo(gpus * (time.Since(m.started) + testnode.Patience).Hours())
}

func (m monitoredNode) checkWaits() {
	d := m.dashboard
	m.wantError(m.Ctl("attach", m.late.Target(), count(2), "--wait=1s"), api.ErrInsufficient)
	last := m.attach(m.vision)[0]
	served := m.background("attach", m.late.Target(), "--wait=10m")
	d.await("Waiting requests", series{m.Node.Name: exactly(1)})
	d.await("Longest current wait", series{"longest": upTo(600)})
	d.await("GPUs by state", series{"attached": exactly(free + 1), "allocated": exactly(0), "free": exactly(0), "unavailable": exactly(0)})
	m.awaitAlerts("RequestsWait pending")
	m.detach(m.vision, "--gpu", last.GPU.UUID)
	m.wantServed(served(), 1)
	m.detach(m.late)
	d.await("Ended waits by outcome", series{"ok": {1, 2}, "insufficient": {1, 2}})
	d.await("Duration of ended waits", series{"median": {.5, 600}}, series{"95th percentile": {1, 600}})
}

func (m monitoredNode) checkUse() {
	d := m.dashboard
	d.await("Idle share by team", series{"vision": exactly(1), "speech": exactly(0), "(none)": exactly(1)})
	d.await("GPU-hours by team", series{"vision": m.gpuHours(3), "speech": m.gpuHours(1), "(none)": m.gpuHours(2)})
	d.await("Idle GPU-hours by team", series{"vision": m.gpuHours(3), "speech": exactly(0), "(none)": m.gpuHours(2)})
	d.await("Idle GPUs by team", series{"vision": upTo(3), "speech": exactly(0), "(none)": upTo(2)})
	recent := d.with("__rate_interval", "3s")
	recent.await("GPUs by team", series{"vision": {1.9, 2.1}, "speech": {.9, 1.1}, "(none)": {.9, 1.1}})
	recent.with("team", "(speech|nobody)").await("GPUs by team", series{"speech": {.9, 1.1}})
	recent.with("team_label", "label_example_com_cost_center").await("GPUs by team", series{"42": {2.9, 3.1}, "(none)": {.9, 1.1}})
	recent.with("team_label", "target_namespace").await("GPUs by team", series{"default": {3.9, 4.1}})
	d.wantChoices("team_label", "label_team", "label_example_com_cost_center", "target_namespace")
	d.wantChoices("team", "speech", "vision")
}

func (m monitoredNode) checkFaults() {
	const records = stateDir + "/chargeback"
	d := m.dashboard

	// A file in place of the directory makes the record of this detach fail.
	m.Sh(`mv "$1" "$1.aside"; touch "$1"`, records)
	restoreRecords := m.untilEnd(func() { m.Sh(`rm "$1"; mv "$1.aside" "$1"`, records) })
	restoreGPU := m.dropOffTheBus(m.detach(m.speech).Attachments[0].GPU)
	resumeScheduler := m.hang("kube-scheduler")
	m.ForceDeletePod(testnode.SlaveNamespace, m.idle[0].SlavePod)
	startRuntime := m.stop("containerd")
	for range 4 {
		m.wantError(m.Ctl("attach", m.late.Target()), api.ErrUnavailable)
	}
	m.awaitAlerts("ChargebackUnwritten pending", "GPUUnavailable pending", "AttachmentStuck pending", "ComponentDown pending", "RequestsFail firing")
	d.await("Failed requests per minute", series{"attach: unavailable": upTo(1), "attach: insufficient": upTo(1)})
	d.await("Nodes with a fault", series{"runtime": exactly(1)}, nil)
	for _, undo := range []func(){startRuntime, restoreGPU, restoreRecords} {
		undo()
	}

	// With the daemon stopped, the rival is certain to get the GPU that has lost its slave pod.
	startDaemon := m.stop(testnode.Daemon)
	m.awaitAlerts("Down pending", "RequestsFail firing")
	d.await("Nodes with a fault", nil, series{"daemon": exactly(1)})
	m.checkDocumentedQueries()
	m.Exec("kubectl", "delete", "pod", "--namespace", testnode.SlaveNamespace, "--force", "--field-selector", "status.phase=Pending")
	resumeScheduler()
	m.pod("rival", testnode.WithGPUs(free-1))
	startDaemon()
	d.await("Firing alerts", series{"GPUHotplugGPUTaken": exactly(1), "GPUHotplugRequestsFail": exactly(1)})
	m.detach(m.vision)
}

// checkDocumentedQueries runs while the daemon is down, which to Prometheus is the same as a node that has vanished.
func (m monitoredNode) checkDocumentedQueries() {
	page, err := os.ReadFile(filepath.Join(m.Checkout, "docs/cost.md"))
	m.must(err)
	queries := regexp.MustCompile("(?s)```promql\n(.*?)```").FindAllStringSubmatch(string(page), -1)
	speech := []bounds{m.gpuHours(1), exactly(0)}
	if len(queries) != len(speech) {
		m.Fatalf("the page has the queries %q", queries)
	}
	for i, query := range queries {
		m.must(m.checkQuery(query[1], "{{label_team}}", series{"vision": m.gpuHours(3), "speech": speech[i], "": m.gpuHours(2)}))
	}
}
