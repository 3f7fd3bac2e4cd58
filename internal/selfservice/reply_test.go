package selfservice

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// wantReplies checks the new Events that are final or carry a reply ID, as "REPLY-ID REASON KIND FINAL".
// It returns the reply of the last one.
func (h *harness) wantReplies(want ...string) (reply annotation.Reply) {
	h.Helper()
	synctest.Wait()
	var recorded []target.Event
	h.change(func() { recorded, h.recorded, h.events = h.recorded, nil, nil })
	var got []string
	for _, e := range recorded {
		if r := e.Request; r.ReplyID != "" || r.Final {
			got = append(got, fmt.Sprintf("%s %s %s %t", r.ReplyID, e.Reason, string(r.Kind), r.Final))
			reply = annotation.Reply{}
			if err := json.Unmarshal([]byte(r.Reply), &reply); err != nil && r.ReplyID != "" {
				h.Errorf("the reply of %+v: %v", e, err)
			}
		}
	}
	if !slices.Equal(got, want) {
		h.Errorf("the replies are %q, want %q", got, want)
	}
	return reply
}

func ownGPU() api.Attachment {
	return api.Attachment{PodUID: "uid-a", Container: "main", Source: api.SourceAnnotation, State: api.StateAttached, SlavePod: "other-tenant-gpu-1"}
}

func TestARequestWithAWaitFailsOnceWithItsKind(t *testing.T) {
	for _, kind := range []api.Kind{api.ErrInsufficient, api.ErrDenied, api.ErrUnavailable, api.ErrNotFound, api.ErrUnsupported} {
		simulate(t, func(h *harness) {
			h.respondWith(api.Result{}, api.Errorf(kind, "no"))
			h.put(newPod("ml/a", "gpus=1", "wait=30min", "request-id=r"))
			h.reload(func(s *config.SelfService) { s.MaxPerPod++ })
			time.Sleep(time.Hour)
			h.put(newPod("ml/a", "gpus=1", "request-id=r"))
			h.wantCalls("uid-a=1")
			if h.last.Wait == nil || *h.last.Wait != 30*time.Minute || h.recorded[0].Request.ID != "r" {
				h.Errorf("the request is %+v, and the Event %+v", h.last, h.recorded[0])
			}
			h.wantReplies(" GPURequestFailed " + string(kind) + " true")
		})
	}
}

func TestARequestWithAWaitInAManifestBeginsWhenTheContainerRuns(t *testing.T) {
	simulate(t, func(h *harness) {
		pending := newPod("ml/a", "gpus=1", "wait=0")
		pending.Status.ContainerStatuses = nil
		h.put(pending)
		time.Sleep(time.Hour)
		h.wantCalls()
		h.wantEvents("waiting for container main to run")
		h.put(newPod("ml/a", "gpus=1", "wait=0"))
		h.wantCalls("uid-a=1")
	})
}

func TestARefusedRequestWithAWaitIsNotServedAfterAReload(t *testing.T) {
	simulate(t, func(h *harness) {
		h.put(newPod("ml/a", "gpus=3", "wait=0"))
		h.reload(func(s *config.SelfService) { s.MaxPerPod = 3 })
		h.wantCalls()
		h.put(newPod("ml/a", "gpus=3", "wait=0", "request-id=again"))
		h.wantCalls("uid-a=3")
	})
}

func TestEveryReplyIDGetsTheRefusalAndItsKind(t *testing.T) {
	simulate(t, func(h *harness) {
		h.put(newPod("ml/a", "gpus=3", "reply-id=1"))
		h.put(newPod("ml/a", "gpus=3", "reply-id=2"))
		h.put(newPod("ml/a", "gpus=3"))
		h.put(newPod("ml/a", "gpus=1", "wait=soon", "reply-id=3"))
		h.put(newPod("web/b", "gpus=1", "reply-id=4"))
		h.wantReplies("1 GPURequestRefused denied true", "2 GPURequestRefused denied true", "3 GPURequestRefused invalid true", "4 GPURequestRefused denied true")
	})
}

func TestTheReplyToARequestHasItsResultButNoSlavePod(t *testing.T) {
	simulate(t, func(h *harness) {
		h.change(func() { h.attached = []api.Attachment{ownGPU()} })
		h.respondWith(api.Result{Attachments: []api.Attachment{ownGPU()}, Warnings: []api.Warning{{Message: "privileged"}}}, nil)
		h.put(newPod("ml/a", "gpus=1", "wait=0", "reply-id=1"))
		reply := h.wantReplies("1 GPURequestServed  true")
		want := ownGPU()
		want.SlavePod = ""
		if !slices.Equal(reply.Attachments, []api.Attachment{want}) || !slices.Equal(reply.Result.Attachments, reply.Attachments) || len(reply.Result.Warnings) != 1 {
			h.Errorf("got %+v", reply)
		}
		h.put(newPod("ml/a", "gpus=1"))
		h.wantCalls("uid-a=1")
		h.wantEvents()
	})
}

func TestARequestThatEndedBeforeIsNotReportedAsServed(t *testing.T) {
	simulate(t, func(h *harness) {
		h.respondWith(api.Result{}, nil)
		h.put(newPod("ml/a", "gpus=1", "wait=0", "reply-id=1"))
		h.wantReplies("1 GPURequestFailed not_found true")
	})
}

func TestAReplyIDAloneReportsTheStatusAndKeepsTheRequestsPlace(t *testing.T) {
	simulate(t, func(h *harness) {
		h.queue()
		h.put(newPod("ml/a", "gpus=1", "wait=1h", "reply-id=1"))
		time.Sleep(2 * minReportedWait)
		h.put(newPod("ml/a", "gpus=1", "wait=1h", "reply-id=2"))
		if reply := h.wantReplies("1 GPURequestWaiting  false", "2 GPUStatus  true"); !reply.Pending {
			h.Errorf("got %+v", reply)
		}
		h.wantCalls("uid-a=1")
	})
}

func TestASlowRequestIsNotSilent(t *testing.T) {
	simulate(t, func(h *harness) {
		h.change(func() {
			h.answer = func(ctx context.Context, _ target.AnnotationRequest) (api.Result, error) {
				<-ctx.Done()
				return api.Result{}, ctx.Err()
			}
		})
		h.put(newPod("ml/a", "gpus=1", "wait=0", "reply-id=1"))
		time.Sleep(2 * minReportedWait)
		h.wantReplies("1 GPURequestWaiting  false")
	})
}

func TestReturningAHeldGPUFailsAtOnceAndIsStillRetried(t *testing.T) {
	simulate(t, func(h *harness) {
		h.put(newPod("ml/a", "gpus=1"))
		h.respondWith(api.Result{}, &api.Error{Kind: api.ErrBusy, Message: "PID 4711", Processes: []api.Process{{PID: 4711, ContainerPID: 7, Command: "python"}}})
		h.put(newPod("ml/a", "reply-id=1"))
		h.wantEvents("GPURequestFailed a GPU is in use by PID 7 (python)")
		time.Sleep(time.Minute)
		h.put(newPod("ml/a", "reply-id=2"))
		time.Sleep(time.Minute)
		h.wantReplies("1 GPURequestFailed busy true", "2 GPURequestFailed busy true")
		if calls := h.take(&h.calls); len(calls) < 10 {
			h.Errorf("the calls are %q", calls)
		}
	})
}

func TestRepliesHaveTheirOwnRateLimit(t *testing.T) {
	simulate(t, func(h *harness) {
		for i := range 2 * podBurst {
			h.put(newPod("ml/a", fmt.Sprint("gpus=x", i)))
		}
		h.take(&h.events)
		for i := range 2 * replyBurst {
			h.put(newPod("ml/a", "gpus=x", fmt.Sprint("reply-id=", i)))
		}
		if got := len(h.take(&h.events)); got != replyBurst {
			h.Errorf("%d replies at once", got)
		}
		h.change(func() { h.recorded = nil })
		time.Sleep(2 * replyInterval)
		h.wantReplies(fmt.Sprint(2*replyBurst-1, " GPURequestRefused invalid true"))
	})
}

func TestAFailedDetachIsNotRetriedOnceThePodAsksAgainEvenInVain(t *testing.T) {
	simulate(t, func(h *harness) {
		h.put(newPod("ml/a", "gpus=1"))
		h.respondWith(api.Result{}, &api.Error{Kind: api.ErrBusy, Processes: []api.Process{{PID: 4711}}})
		h.put(newPod("ml/a", "reply-id=1"))
		h.put(newPod("ml/a", "gpus=99"))
		h.take(&h.calls)
		time.Sleep(time.Minute)
		h.wantCalls()
	})
}
