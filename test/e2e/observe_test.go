package e2e

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/observe/chargeback"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// This test uses cgroup v1, because the test node's kubelet cannot be restarted on cgroup v2.
func TestObserve(t *testing.T) {
	plan{
		flavour: testnode.Flavour{Cgroup: "v1", Driver: "systemd"},
		shared: []scenario{
			gpusShowsMemoryAndUtilisation,
			eventsFollowAnAttachment,
			failedAttachIsReportedInEventsAndTheJournal,
			everyEndedAttachmentHasOneChargebackRecord,
			dashboardAndAlertsFollowTheNode,
			annotationIsAuditedAndCounted,
			metricsAndSubscribersSurviveAMovedKubelet,
		},
		alone: []scenario{journalHasTheGPUHoursByTeam, podLogHasTheGPUHoursByTeam, rebootEndsChargebackRecords},
	}.run(t)
}

func gpusShowsMemoryAndUtilisation(s *scene) {
	busy := s.stage.resident.attachment.GPU.UUID
	s.tellDriver("jobs", busy+" 1 37 2048 running")
	var result api.GPUsResult
	s.must(json.Unmarshal([]byte(s.ctl("gpus").Stdout), &result))
	var loads []string
	for _, gpu := range result.GPUs {
		if gpu.Memory == nil || gpu.UtilizationPercent == nil {
			s.Fatalf("got %+v", gpu)
		}
		loads = append(loads, fmt.Sprint(gpu.UUID == busy, *gpu.UtilizationPercent, gpu.Memory.UsedBytes>>30, gpu.Memory.TotalBytes>>30))
	}
	s.must(equal("loads", loads, append(slices.Repeat([]string{"false 0 0 80"}, free), "true 37 2 80")))
	s.wantText(s.Exec("gpuhotplugctl", "gpus"), "37%")
}

// statesOf reads events until the pod's attachment is removed, and returns the states that it went through. It fails
// the test if a sequence number is missing.
func (s *scene) statesOf(c testnode.Container, next func() (api.Event, error)) string {
	s.Helper()
	var states []string
	for seq := uint64(0); ; {
		e, err := next()
		if s.must(err); seq != 0 && e.Seq != seq+1 {
			s.Fatalf("%+v follows event %d", e, seq)
		}
		if seq = e.Seq; e.Attachment != nil && e.Attachment.PodUID == c.PodUID {
			if states = append(states, string(e.Attachment.State)); e.Type == api.EventRemoved {
				return strings.Join(slices.Compact(states), " ") + ": " + e.Attachment.Reason
			}
		}
	}
}

const usualStates = "reserving granting attached revoking releasing detached: detached"

func eventsFollowAnAttachment(s *scene) {
	c := s.pod("target")
	s.attach(c)
	follow := s.Command("timeout", fmt.Sprint(5*testnode.Patience.Seconds()), "gpuhotplugctl", "events", "--follow", "-o", "json")
	out, err := follow.StdoutPipe()
	s.must(err)
	s.must(follow.Start())
	lines := bufio.NewReader(out)
	_, err = lines.Peek(1) // the first output shows that the command has subscribed
	s.must(err)
	s.detach(c)
	s.wantText(s.statesOf(c, func() (e api.Event, err error) {
		line, err := lines.ReadBytes('\n')
		if err == nil {
			err = json.Unmarshal(line, &e)
		}
		return e, err
	}), usualStates)
	s.wantText(s.Exec("gpuhotplugctl", "events"), c.Pod+"/"+c.Name, "GPUAttached: attached GPU-")

	s.Exec("systemctl", "restart", testnode.Daemon)
	last, _ := io.ReadAll(lines)
	_ = follow.Wait() // the exit code is checked below
	if exit := follow.ProcessState.ExitCode(); exit != 8 || !strings.Contains(string(last), `{"error":{"kind":"unavailable"`) {
		s.Errorf("when the daemon stopped, events exited %d after %s", exit, last)
	}
	s.AwaitReady()
}

func failedAttachIsReportedInEventsAndTheJournal(s *scene) {
	c := s.pod("target")
	s.wantError(s.Ctl("attach", c.Target(), "--resource", "example.com/gpu"), api.ErrInvalid)
	s.wantError(s.Ctl("attach", c.Target(), count(free+1)), api.ErrInsufficient, s.stage.resident.Pod)
	s.awaitEvent(c, "GPUAttachFailed", "is not on offer")
	s.awaitEvent(c, "GPUAttachFailed", "too few of the node's GPUs are free")
	if described := s.Exec("kubectl", "describe", "pod", c.Pod); !strings.Contains(described, "GPUAttachFailed") || strings.Contains(described, s.stage.resident.Pod) {
		s.Errorf("want an Event about the failure that names no other pod, got:\n%s", described)
	}

	for priority, pattern := range map[string]string{
		"warning..warning": `level=WARN msg=event reason=GPUAttachFailed target=\S+/` + c.Pod + "/",
		"info..info":       `level=INFO msg=attach peer.pid=[1-9]\d* peer.command=gpuhotplugctl params=.*` + c.Pod + `.* outcome=\w+ .* duration=\S+ audit=true$`,
	} {
		s.Await("the journal has two lines at "+priority, func() error {
			journal := s.Exec("journalctl", "--unit", testnode.Daemon, "--output", "cat", "--all", "--priority", priority)
			if n := len(regexp.MustCompile("(?m)^"+pattern).FindAllString(journal, -1)); n != 2 {
				return fmt.Errorf("%d match %s in\n%s", n, pattern, journal)
			}
			return nil
		})
	}
}

// wantCharged checks that an attachment has exactly one chargeback record, and returns that record.
func (s *scene) wantCharged(a api.Attachment, reason string) chargeback.Record {
	s.Helper()
	var records []chargeback.Record
	s.must(json.Unmarshal([]byte(s.Sh(`jq -s --arg id "$1" 'map(select(.id == $id))' /var/lib/gpuhotplug/chargeback/*.jsonl`, a.ID)), &records))
	if len(records) != 1 {
		s.Fatalf("attachment %s (%s): want one chargeback record, got %+v", a.ID, reason, records)
	}
	r := records[0]
	if r.Reason != reason || r.PodUID != a.PodUID || r.GPU != a.GPU.UUID || !r.Start.Equal(a.AttachedAt) || r.End.Before(r.Start) {
		s.Errorf("attachment %+v (%s) does not match its chargeback record %+v", a, reason, r)
	}
	return r
}

func everyEndedAttachmentHasOneChargebackRecord(s *scene) {
	detached, evicted, deleted := s.pod("detached"), s.pod("evicted"), s.pod("deleted")
	moved := s.attach(deleted)[0]
	a := s.ctl("move", deleted.Target(), detached.Target()).Attachments[0]
	b, c := s.attach(evicted)[0], s.attach(deleted)[0]
	for _, attachment := range []api.Attachment{a, b, c} {
		s.awaitSlaveRunning(attachment)
	}

	// Without the API server the attachment stays in the ledger, so the restarted daemon processes its end a second
	// time.
	resume := s.hang("kube-apiserver")
	s.wantError(s.Ctl("detach", "--id", a.ID), api.ErrUnavailable, "is revoked")
	first := s.wantCharged(a, "detached")
	s.killDaemon()
	resume()
	s.awaitAllBut(b, c)

	s.Exec("kubectl", "delete", "pod", "--wait=false", "--namespace", testnode.SlaveNamespace, b.SlavePod)
	s.DeletePod(deleted.Namespace, deleted.Pod)
	s.awaitAllFree()
	if again := s.wantCharged(a, "detached"); again != first {
		s.Errorf("the chargeback record changed from %+v to %+v", first, again)
	}
	s.wantCharged(moved, "moved")
	s.wantCharged(b, "reclaimed")
	s.wantCharged(c, "pod-ended")
}

func (s *scene) awaitAllBut(staying ...api.Attachment) {
	s.Helper()
	s.Await("the other attachments are gone", func() error { return s.accounting(staying...) })
}

func rebootEndsChargebackRecords(s *scene) {
	a := s.attach(s.pod("target"))[0]
	s.awaitSlaveRunning(a)
	s.Exec("systemctl", "stop", testnode.Daemon)
	stopped := time.Now()
	s.checkJournal() // the journal does not survive the reboot
	s.Reboot()
	s.awaitAllFree()
	if r := s.wantCharged(a, "rebooted"); r.End.After(stopped) {
		s.Errorf("want the record to end by %v, when the daemon stopped, got %+v", stopped, r)
	}
}

const metricsPort = "9479"

func (s *scene) awaitSeries(series ...string) {
	s.Helper()
	s.Await("the metrics have the expected series", func() error {
		out := s.Try("bash", "-ec", `exec 3<>"/dev/tcp/127.0.0.1/$0"; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; grep ^gpuhotplug_ <&3`, metricsPort)
		if i := slices.IndexFunc(series, func(line string) bool { return !strings.Contains(out.Stdout, "gpuhotplug_"+line) }); i >= 0 {
			return fmt.Errorf("no %s in %v", series[i], out)
		}
		return nil
	})
}

func annotationIsAuditedAndCounted(s *scene) {
	c, since := s.pod("target"), time.Now()
	s.Exec("gpuhotplugctl", "setup", "--self-service", "--kubeconfig", testnode.AdminKubeconfig)
	undo := s.editConfig("metrics_address = '" + metricsPort + "'\n[self_service]\nnamespaces = ['default']")
	s.Exec("systemctl", "restart", testnode.Daemon)
	s.AwaitReady()
	for _, count := range []string{"1", "0"} {
		s.Exec("kubectl", "annotate", "--overwrite", "pod", c.Pod, "gpuhotplug.io/gpus="+count)
		s.awaitJournal(since, " count="+count+` request_id="" outcome=ok gpus=GPU-`)
	}
	s.awaitSeries(`operations_total{method="annotation",outcome="ok"} 2` + "\n")
	undo()
	s.Exec("systemctl", "restart", testnode.Daemon)
	s.AwaitReady()
}

func metricsAndSubscribersSurviveAMovedKubelet(s *scene) {
	const dir = "/var/lib/moved-kubelet"
	listening := func() string {
		return s.Sh(`ss --no-header --listening --tcp --numeric --processes | awk '/"gpuhotplugd"/ {print $4}'`)
	}
	s.must(equal("ports by default", lines(listening()), nil))
	s.Sh(`sed -i "s/^#metrics_address = .*/metrics_address = '$2'/" "$1"; systemctl restart gpuhotplugd`, packagedConfig, metricsPort)
	s.AwaitReady()
	s.Await("the daemon listens on loopback", func() error { return equal("ports", lines(listening()), []string{"127.0.0.1:" + metricsPort}) })

	ctx, cancel := context.WithTimeout(s.Context(), 5*testnode.Patience)
	defer cancel()
	events, err := s.Client().Subscribe(ctx, api.SubscribeRequest{})
	s.must(err)
	defer events.Close()
	s.must(equal("the snapshot", uuids(events.Attachments), []string{s.stage.resident.attachment.GPU.UUID}))
	c := s.pod("target")
	a := s.attach(c)[0]
	s.awaitSlaveRunning(a)
	const attaches = `operations_total{method="attach",outcome="ok"} 1` + "\n"
	s.awaitSeries(attaches, `gpus{state="attached"} 2`, `component_up{component="kubelet"} 1`, "subscribers 1",
		`phase_duration_seconds_count{phase="granting"} 1`, `gpu_seconds_total{target_namespace="default"}`,
		fmt.Sprintf(`attachment_info{id=%q,slave_pod=%q,target_container=%q,target_namespace="default",target_pod=%q,uuid=%q} 1`,
			a.ID, a.SlavePod, c.Name, c.Pod, a.GPU.UUID))

	s.Exec("ln", "-s", "/var/lib/kubelet", dir)
	s.restartKubeletWith("/usr/local/bin/kubelet --root-dir " + dir)
	s.awaitFound("kubelet", "in "+dir)
	s.awaitAllBut(a)
	s.detach(c)
	s.wantText(s.statesOf(c, events.Next), usualStates)
	s.awaitSeries(attaches, `attachments_ended_total{reason="detached"} 1`)
}
