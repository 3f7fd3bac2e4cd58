package kube_test

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

var notebook = target.Target{Namespace: "default", Pod: "notebook", PodUID: "u", Container: "main"}

func TestEventsGoToTheTargetsPodAlsoAfterARefusal(t *testing.T) {
	c, posted := newCluster(t), make(chan corev1.Event, 2)
	c.HandleFunc("POST /api/v1/namespaces/default/events", func(w http.ResponseWriter, r *http.Request) {
		var event corev1.Event
		if err := json.NewDecoder(r.Body).Decode(&event); err != nil {
			t.Error(err)
		}
		posted <- event
		testenv.Refuse(w, http.StatusTooManyRequests, "no", "")
	})
	recorder := kube.NewRecorder(c.Cluster, slog.New(slog.DiscardHandler))
	recorder.Record(target.Event{Target: notebook, Reason: "GPUAttached", Message: "m"})
	recorder.Record(target.Event{Target: notebook, Reason: "GPURepaired", Message: "m", Warning: true})
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	running.Go(func() { recorder.Run(ctx) })
	pod := corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: "default", Name: "notebook", UID: "u", FieldPath: "spec.containers{main}"}
	for _, want := range []string{"Normal GPUAttached m", "Warning GPURepaired m"} {
		if e := <-posted; e.Type+" "+e.Reason+" "+e.Message != want || e.InvolvedObject != pod || e.Source.Host != "gpu-7" {
			t.Errorf("got %+v, want %s", e, want)
		}
	}
}

func TestRecordLogsEveryEventAndNeverBlocks(t *testing.T) {
	const events = 1000
	var log strings.Builder
	recorder := kube.NewRecorder(nil, slog.New(slog.NewTextHandler(&log, nil)))
	for range events {
		recorder.Record(target.Event{Target: notebook, Reason: "GPUAttached"})
	}
	if got := strings.Count(log.String(), "target=default/notebook/main"); got != events || !strings.Contains(log.String(), "in the log only") {
		t.Errorf("%d of %d events are logged, or the overflow is not", got, events)
	}
}
