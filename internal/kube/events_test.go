package kube_test

import (
	"encoding/json"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

var notebook = target.Target{Namespace: "default", Pod: "notebook", PodUID: "u", Container: "main"}

// newRecorder returns a recorder whose first posts are answered with the given codes. Later posts are accepted.
func newRecorder(t *testing.T, codes ...int) (*kube.Recorder, <-chan corev1.Event) {
	c, posted := newCluster(t), make(chan corev1.Event, 16)
	var posts atomic.Int32
	c.HandleFunc("POST /api/v1/namespaces/default/events", func(w http.ResponseWriter, r *http.Request) {
		var event corev1.Event
		if err := json.NewDecoder(r.Body).Decode(&event); err != nil {
			t.Error(err)
		}
		posted <- event
		if i := int(posts.Add(1)) - 1; i < len(codes) {
			testenv.Refuse(w, codes[i], "no", "")
		}
	})
	return kube.NewRecorder(c.Cluster, slog.New(slog.DiscardHandler)), posted
}

func runRecorder(t *testing.T, recorder *kube.Recorder) {
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { recorder.Run(t.Context()) })
}

func TestEventsAreAttachedToTheTargetsPodAndARefusedOneIsDropped(t *testing.T) {
	recorder, posted := newRecorder(t, http.StatusUnprocessableEntity)
	recorder.Record(target.Event{Target: notebook, Reason: "GPUAttached", Message: "m"})
	recorder.Record(target.Event{Target: notebook, Reason: "GPURepaired", Message: "m", Warning: true})
	runRecorder(t, recorder)
	pod := corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: "default", Name: "notebook", UID: "u", FieldPath: "spec.containers{main}"}
	for _, want := range []string{"Normal GPUAttached m", "Warning GPURepaired m"} {
		if e := <-posted; e.Type+" "+e.Reason+" "+e.Message != want || e.InvolvedObject != pod || e.Source.Host != "gpu-7" {
			t.Errorf("got %+v, want %s", e, want)
		}
	}
}

func TestAnEventIsRetriedUnderTheSameNameDuringAnOutage(t *testing.T) {
	recorder, posted := newRecorder(t, http.StatusServiceUnavailable, http.StatusTooManyRequests)
	recorder.Record(target.Event{Target: notebook, Reason: "GPUAttached"})
	recorder.Record(target.Event{Target: notebook, Reason: "GPUDetached"})
	runRecorder(t, recorder)
	first := <-posted
	for range 2 {
		if again := <-posted; again.Name == "" || again.Name != first.Name || again.Reason != "GPUAttached" {
			t.Errorf("tried %+v after %+v", again, first)
		}
	}
	if next := <-posted; next.Name == first.Name || next.Reason != "GPUDetached" {
		t.Errorf("the next event is %+v", next)
	}
}

func TestAWarningIsRepeatedOnlyAfterAnotherEvent(t *testing.T) {
	recorder, posted := newRecorder(t)
	failed := target.Event{Target: notebook, Reason: "GPUAttachFailed", Warning: true}
	attached := target.Event{Target: notebook, Reason: "GPUAttached"}
	for _, e := range []target.Event{failed, failed, failed, attached, attached, failed} {
		recorder.Record(e)
	}
	runRecorder(t, recorder)
	for i, want := range []target.Event{failed, attached, attached, failed} {
		if e := <-posted; e.Reason != want.Reason {
			t.Errorf("event %d is %s, want %s", i, e.Reason, want.Reason)
		}
	}
}

func TestTheSameWarningForAnotherRequestIsPostedWithItsAnnotations(t *testing.T) {
	recorder, posted := newRecorder(t)
	requests := []target.RequestInfo{{ID: "1", Kind: api.ErrDenied}, {ID: "1", ReplyID: "2", Kind: api.ErrDenied, Final: true, Reply: "{}"}}
	for _, request := range requests {
		recorder.Record(target.Event{Target: notebook, Reason: "GPURequestFailed", Warning: true, Request: request})
	}
	runRecorder(t, recorder)
	for _, want := range requests {
		if e := <-posted; target.RequestInfoFrom(e.Annotations) != want {
			t.Errorf("got %v, want %+v", e.Annotations, want)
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
