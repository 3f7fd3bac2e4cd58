package metrics

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/quota"
)

func healthyNode() Node {
	return Node{
		GPUs: func(context.Context) (api.GPUsResult, error) {
			return api.GPUsResult{GPUs: []api.GPUStatus{{State: api.GPUFree}, {State: api.GPUFree}, {State: api.GPUAttached}}}, nil
		},
		Status: func(context.Context) (api.Status, error) {
			return api.Status{Components: []api.Component{{Name: "kubelet", OK: true}, {Name: "driver"}}, Queue: make([]api.Waiter, 3)}, nil
		},
		Subscribers: func() (int, uint64) { return 4, 5 },
		Unwritten:   func() int { return 6 },
		Activity:    func(string, time.Time) (device.Activity, error) { return device.Activity{}, nil },
	}
}

func scrape(m *Metrics) string {
	answer := httptest.NewRecorder()
	m.handler(slog.New(slog.DiscardHandler)).ServeHTTP(answer, httptest.NewRequest("GET", "/metrics", nil))
	return answer.Body.String()
}

// wantSeries checks lines of a scrape, which are given without the gpuhotplug_ prefix. A leading ! means that no line may start that way.
func wantSeries(t *testing.T, m *Metrics, lines ...string) {
	t.Helper()
	text := scrape(m)
	for _, line := range lines {
		if start, absent := strings.CutPrefix(line, "!"); absent && strings.Contains(text, "\ngpuhotplug_"+start) ||
			!absent && !strings.Contains(text, "\ngpuhotplug_"+line+"\n") {
			t.Fatalf("want %s in\n%s", line, text)
		}
	}
}

func change(m *Metrics, id, namespace string, state api.AttachmentState) {
	a := api.Attachment{ID: id, State: state, Namespace: namespace, Pod: "notebook", Container: "main", SlavePod: "s", GPU: api.GPU{UUID: "GPU-a"}}
	if state != api.StateReserving && state != api.StateGranting {
		a.AttachedAt = time.Now()
	}
	e := api.Event{Type: api.EventChanged, Attachment: &a}
	if state == api.StateDetached {
		e.Type, a.Reason = api.EventRemoved, "pod-ended"
	}
	m.Event(e)
}

func TestMetricsFollowAnAttachmentsLifecycle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := New(healthyNode())
		spend := func(state api.AttachmentState, seconds time.Duration) {
			change(m, "a", "ml", state)
			time.Sleep(seconds * time.Second)
		}
		spend(api.StateReserving, 1)
		spend(api.StateGranting, 2)
		wantSeries(t, m, `attachments{state="granting"} 1`, "!attachment_info", "!gpu_seconds_total")
		change(m, "found-at-start", "ml", api.StateRevoking)
		spend(api.StateAttached, 100)
		wantSeries(t, m, `gpu_seconds_total{target_namespace="ml"} 200`,
			`attachment_info{id="a",slave_pod="s",target_container="main",target_namespace="ml",target_pod="notebook",uuid="GPU-a"} 1`)
		change(m, "found-at-start", "ml", api.StateDetached)
		spend(api.StateRevoking, 4)
		spend(api.StateReleasing, 8)
		spend(api.StateDetached, 16)
		wantSeries(t, m, `gpu_seconds_total{target_namespace="ml"} 204`, `attachments_ended_total{reason="pod-ended"} 2`,
			`attachments{state="attached"} 0`, "!attachment_info", `!phase_duration_seconds_sum{phase="attached"}`,
			`phase_duration_seconds_sum{phase="reserving"} 1`, `phase_duration_seconds_sum{phase="granting"} 2`,
			`phase_duration_seconds_sum{phase="revoking"} 4`, `phase_duration_seconds_sum{phase="releasing"} 8`)
	})
}

func TestNamespacesAreBoundedAndExpire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := New(healthyNode())
		for i := range maxNamespaces + 10 {
			change(m, "a", fmt.Sprint("team-", i), api.StateAttached)
			time.Sleep(time.Second)
			change(m, "a", fmt.Sprint("team-", i), api.StateDetached)
		}
		wantSeries(t, m, `gpu_seconds_total{target_namespace="team-0"} 1`, `gpu_seconds_total{target_namespace="_other"} 10`)
		time.Sleep(accountRetention + time.Second)
		wantSeries(t, m, "!gpu_seconds_total")
	})
}

func TestOperationsAndRepairsAreCounted(t *testing.T) {
	m := New(healthyNode())
	m.Operation("attach", nil, time.Second)
	m.Operation("attach", api.Errorf(api.ErrBusy, "held"), time.Second)
	m.Operation("scale", fmt.Errorf("waited: %w", &quota.Exceeded{}), time.Second)
	m.Operation("detach", errors.New("anything"), time.Second)
	for _, reason := range []string{"GPUAttached", "GPURepaired", "GPURestored", "GPURepairFailed"} {
		m.Event(api.Event{Type: api.EventNotice, Notice: &api.Notice{Reason: reason}})
	}
	wantSeries(t, m, `operations_total{method="attach",outcome="ok"} 1`, `operations_total{method="attach",outcome="busy"} 1`,
		`operations_total{method="detach",outcome="internal"} 1`, `operation_duration_seconds_sum{method="attach"} 2`,
		`repairs_total{outcome="ok"} 2`, `repairs_total{outcome="failed"} 1`, `notices_total{reason="GPUAttached"} 1`,
		`notices_total{reason="GPUIdleButHeld"} 0`, `operations_total{method="scale",outcome="over_quota"} 1`)
}

func TestWaitsAreMeasuredWhileTheyLastAndWhenTheyEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		node, now := healthyNode(), time.Now()
		node.Status = func(context.Context) (api.Status, error) {
			return api.Status{Queue: []api.Waiter{
				{Since: now.Add(-time.Hour)}, {Since: now.Add(-time.Minute), Reason: "no GPU"}, {Since: now.Add(-time.Second), Reason: "no GPU"},
			}}, nil
		}
		m := New(node)
		m.Waited(api.SourcePod, nil, 20*time.Second)
		m.Waited(api.SourceSocket, api.Errorf(api.ErrInsufficient, "timed out"), time.Minute)
		wantSeries(t, m, "longest_wait_seconds 60", `wait_duration_seconds_count{outcome="ok",source="annotation"} 0`,
			`wait_duration_seconds_sum{outcome="ok",source="pod"} 20`, `wait_duration_seconds_sum{outcome="insufficient",source="socket"} 60`)
	})
}

func TestScrapesShareOneQueryAndSucceedWhileItHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		node, hang := healthyNode(), make(chan struct{})
		var queries atomic.Int32
		node.GPUs = func(ctx context.Context) (api.GPUsResult, error) {
			if queries.Add(1) == 2 {
				<-hang
			}
			return healthyNode().GPUs(ctx)
		}
		m := New(node)
		for range 3 {
			wantSeries(t, m, `gpus{state="free"} 2`, `gpus{state="unavailable"} 0`, `component_up{component="driver"} 0`,
				"waiting_requests 3", "subscribers 4", "subscribers_dropped_total 5", "chargeback_unwritten_records 6")
		}
		for range 3 {
			time.Sleep(cacheTTL)
			wantSeries(t, m, "!gpus", `component_up{component="kubelet"} 1`)
		}
		if queries.Load() != 2 {
			t.Errorf("the node was queried %d times", queries.Load())
		}
		close(hang)
		synctest.Wait()
		wantSeries(t, m, `gpus{state="free"} 2`)
	})
}
