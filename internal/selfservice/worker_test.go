package selfservice

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
)

func TestEachWishIsPassedOnOnce(t *testing.T) {
	simulate(t, func(w *world) {
		w.put(newPod("ml/plain"))
		w.put(newPod("ml/a", "gpus=2"))
		w.put(newPod("ml/a", "gpus= 2", "example.com/other=x"))
		w.pods.Listed([]corev1.Pod{*newPod("ml/a", "gpus=2")})
		time.Sleep(time.Hour)
		w.wantCalls("uid-a=2")
		w.put(newPod("ml/a", "gpus=2", "request-id=1"))
		w.put(newPod("ml/a"))
		w.wantCalls("uid-a=2", "uid-a=0")
		w.wantEvents()
	})
}

func TestWaitingWishOutlastsABadValueButNotItsPod(t *testing.T) {
	simulate(t, func(w *world) {
		w.queue()
		w.put(newPod("ml/a", "gpus=1"))
		w.wantEvents()
		time.Sleep(time.Hour)
		w.put(newPod("ml/a", "gpus=x"))
		w.put(newPod("ml/a", "gpus=1"))
		w.wantCalls("uid-a=1")
		w.wantEvents("GPURequestWaiting waiting for a GPU", `GPURequestRefused gpuhotplug.io/gpus="x"`)

		pod := newPod("ml/a", "gpus=2")
		w.put(pod)
		w.wantCalls("left", "uid-a=2")
		pod.DeletionTimestamp = new(metav1.Now())
		w.put(pod)
		w.wantCalls("left")
		w.pods.Changed(pod, true)
		w.wantCalls("uid-a=0")
		w.service.tasks.Wait() // its worker is gone
	})
}

func TestWishInAManifestWaitsForTheContainerWithoutAsking(t *testing.T) {
	simulate(t, func(w *world) {
		w.answerWith(api.Result{}, api.Errorf(api.ErrNotFound, "it does not run"))
		pending := newPod("ml/a", "gpus=1")
		pending.Status = corev1.PodStatus{}
		w.put(pending)
		time.Sleep(time.Hour)
		w.wantCalls("uid-a=1")
		w.wantEvents("GPURequestWaiting waiting for container main to run")
		w.change(func() { w.answer = nil })
		w.put(newPod("ml/a", "gpus=1"))
		w.wantCalls("uid-a=1")
	})
}

func TestFailureIsToldOnceAndRetriedAsItsKindDeserves(t *testing.T) {
	held := &api.Error{Kind: api.ErrBusy, Processes: []api.Process{{PID: 4711, ContainerPID: 7, Command: "python"}}}
	for _, c := range []struct {
		err         error
		event       string
		least, most int
	}{
		{held, "GPURequestWaiting waiting to take back a GPU until the processes that hold it have ended: PID 7 (python)", 800, 1000},
		{api.Errorf(api.ErrUnavailable, "down"), "GPURequestWaiting", 800, 1000},
		{api.Errorf(api.ErrNotFound, "the status is behind"), "GPURequestWaiting", 12, 30},
		{api.Errorf(api.ErrInsufficient, "too many"), "GPURequestFailed", 12, 30},
		{api.Errorf(api.ErrUnsupported, "%s", strings.Repeat("é", maxMessage)), "é...", 1, 3},
	} {
		simulate(t, func(w *world) {
			w.answerWith(api.Result{}, c.err)
			w.put(newPod("ml/a", "gpus=1"))
			time.Sleep(time.Hour)
			w.wantEvents(c.event)
			if tries := len(w.take(&w.calls)); tries < c.least || tries > c.most {
				w.Errorf("%.40s: %d tries in an hour", c.event, tries)
			}
		})
	}
}

func TestWishThatChangesNothingSaysWhy(t *testing.T) {
	simulate(t, func(w *world) {
		w.answerWith(api.Result{}, nil)
		w.change(func() { w.attached = []api.Attachment{{PodUID: "uid-a", Container: "main", Source: api.SourceSocket}} })
		w.put(newPod("ml/a", "gpus=1"))
		w.put(newPod("ml/a", "gpus=1", "ttl=1h"))
		w.wantEvents("enough GPUs from an operator", "once gpuhotplug.io/request-id changes")
		w.change(func() { w.attached[0].Source = api.SourceAnnotation })
		w.put(newPod("ml/a", "gpus=1", "ttl=1h", "request-id=renew"))
		w.wantEvents()
		w.answerWith(api.Result{Warnings: []api.Warning{{Message: "privileged"}}}, nil)
		w.put(newPod("ml/a", "gpus=2"))
		w.wantEvents("GPURequestWarning privileged")
	})
}

func TestOtherContainersCountAgainstThePodsCap(t *testing.T) {
	simulate(t, func(w *world) {
		w.change(func() { w.attached = []api.Attachment{{PodUID: "uid-a", Container: "side", Source: api.SourceSocket}} })
		w.put(newPod("ml/a", "gpus=2"))
		w.wantCalls()
		w.wantEvents("other containers have 1 of the 2")
		w.change(func() { w.attached[0].PodUID = "of an earlier pod" })
		time.Sleep(soonRetry)
		w.wantCalls("uid-a=2")
	})
}

func TestFlippingIsSlowedAndTheLastValueWins(t *testing.T) {
	simulate(t, func(w *world) {
		const lasting = 20 * time.Second
		for i := range int(lasting / (10 * time.Millisecond)) {
			w.put(newPod("ml/a", "gpus=1"))
			w.put(newPod("ml/a"))
			w.put(newPod("ml/a", fmt.Sprint("gpus=x", i)))
			time.Sleep(10 * time.Millisecond)
		}
		w.put(newPod("ml/a", "gpus=last"))
		time.Sleep(time.Hour)
		// A turn is at most a return and a request.
		if calls := w.take(&w.calls); len(calls) > 2*(callBurst+int(lasting/callEvery)+1) || calls[len(calls)-1] != "uid-a=0" {
			w.Errorf("%d calls, the last %s", len(calls), calls[len(calls)-1])
		}
		if events := w.take(&w.events); len(events) > podBurst+int(lasting/podEvery)+1 || !strings.Contains(events[len(events)-1], `"last"`) {
			w.Errorf("%d events, the last %s", len(events), events[len(events)-1])
		}
	})
}

func TestPuttingTheAnnotationBackAsksAnewHoweverQuickly(t *testing.T) {
	simulate(t, func(w *world) {
		for i := range callBurst { // so that the next call is put off
			w.put(newPod("ml/a", "gpus=1", fmt.Sprint("request-id=", callBurst-i)))
		}
		w.take(&w.calls)
		w.answerWith(api.Result{}, nil)
		w.change(func() { w.attached = []api.Attachment{{PodUID: "uid-a", Container: "main", Source: api.SourceSocket}} })
		w.put(newPod("ml/a"))
		w.put(newPod("ml/a", "gpus=1", "request-id=1"))
		w.wantCalls()
		time.Sleep(time.Minute)
		w.wantCalls("uid-a=0", "uid-a=1")
		w.wantEvents("from an operator")
	})
}

func TestManyPodsOfANamespaceDoNotCrowdOutAnother(t *testing.T) {
	simulate(t, func(w *world) {
		for i := range 2 * namespaceBurst {
			w.put(newPod(fmt.Sprint("noisy/", i), "gpus=1"))
		}
		if got := len(w.take(&w.events)); got != namespaceBurst {
			w.Errorf("%d events at once", got)
		}
		w.put(newPod("ml/a", "gpus=x"))
		w.wantEvents("is not a count")
	})
}
