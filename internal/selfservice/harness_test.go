package selfservice

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func settings() config.SelfService {
	return config.SelfService{
		Namespaces: []string{"ml"}, NamespaceSelector: "team", MaxPerPod: 2, MaxPerNamespace: 4,
		DefaultTTL: 8 * time.Hour, MaxTTL: 24 * time.Hour, DefaultIdlePolicy: api.IdleUnheld, Patience: time.Minute,
	}
}

// newPod returns a running pod, given as NAMESPACE/NAME. Annotations are KEY=VALUE, where gpuhotplug's own keys omit their prefix.
func newPod(name string, annotations ...string) *corev1.Pod {
	pod := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "main"}}}}
	pod.Namespace, pod.Name, _ = strings.Cut(name, "/")
	pod.UID, pod.Annotations = types.UID("uid-"+pod.Name), map[string]string{}
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "main", ContainerID: "1", State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}}}
	for _, annotation := range annotations {
		key, value, _ := strings.Cut(annotation, "=")
		if !strings.Contains(key, "/") {
			key = "gpuhotplug.io/" + key
		}
		pod.Annotations[key] = value
	}
	return pod
}

// harness stands in for the watches and the manager, on a fake clock.
type harness struct {
	*testing.T
	service    *Service
	pods       kube.Collection[corev1.Pod]
	namespaces kube.Collection[corev1.Namespace]

	mu sync.Mutex
	// answer is what ServeAnnotation does. Without it, a GPU is attached or detached at once.
	answer        func(context.Context, target.AnnotationRequest) (api.Result, error)
	annotated     []target.Target
	attached      []api.Attachment
	calls, events []string
	recorded      []target.Event
	// last is the most recent request.
	last target.AnnotationRequest
}

// simulate starts with empty lists. The selector matches no namespace.
func simulate(t *testing.T, test func(*harness)) {
	simulateStart(t, func(h *harness) {
		h.pods.Listed(nil)
		h.namespaces.Listed(nil)
		test(h)
	})
}

func simulateStart(t *testing.T, test func(*harness)) {
	synctest.Test(t, func(t *testing.T) {
		h := &harness{T: t}
		h.service = New(config.NewLive(config.Config{SelfService: settings()}), nil, h, func(e target.Event) {
			h.change(func() { h.events, h.recorded = append(h.events, e.Reason+" "+e.Message), append(h.recorded, e) })
		})
		h.pods, h.namespaces = h.service.podsOfNode(t.Context()), h.service.selectedNamespaces(t.Context(), settings().NamespaceSelector)
		go h.service.followSettings(t.Context())
		synctest.Wait()
		t.Cleanup(h.service.tasks.Wait)
		test(h)
	})
}

func (h *harness) change(edit func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	edit()
}

func (h *harness) ServeAnnotation(ctx context.Context, req target.AnnotationRequest) (api.Result, error) {
	h.mu.Lock()
	h.calls = append(h.calls, fmt.Sprintf("%s=%d", req.Target.PodUID, req.Count))
	h.last = req
	answer := h.answer
	h.mu.Unlock()
	if answer != nil {
		return answer(ctx, req)
	}
	return api.Result{Attachments: make([]api.Attachment, 1)}, nil
}

func (h *harness) AnnotatedPods() (pods []target.Target) {
	h.change(func() { pods = h.annotated })
	return pods
}

func (h *harness) List(context.Context, api.ListRequest) (result api.ListResult, _ error) {
	h.change(func() { result.Attachments = slices.Clone(h.attached) })
	return result, nil
}

func (h *harness) respondWith(result api.Result, err error) {
	h.change(func() {
		h.answer = func(context.Context, target.AnnotationRequest) (api.Result, error) { return result, err }
	})
}

// queue makes every request for GPUs wait, and records when a request leaves the queue.
func (h *harness) queue() {
	h.change(func() {
		h.answer = func(ctx context.Context, req target.AnnotationRequest) (api.Result, error) {
			if req.Count > 0 {
				async.ReportProgress(ctx, "waiting for a GPU")
				<-ctx.Done()
				h.change(func() { h.calls = append(h.calls, "left") })
			}
			return api.Result{}, ctx.Err()
		}
	})
}

func (h *harness) put(pod *corev1.Pod) {
	h.pods.Changed(pod, false)
	synctest.Wait()
}

func (h *harness) label(namespace string, selected bool) {
	var object corev1.Namespace
	object.Name = namespace
	h.namespaces.Changed(&object, !selected)
}

// take returns what has been added to a list since the last time.
func (h *harness) take(list *[]string) (taken []string) {
	synctest.Wait()
	h.change(func() { taken, *list = *list, nil })
	return taken
}

func (h *harness) wantCalls(want ...string) {
	h.Helper()
	if got := h.take(&h.calls); !slices.Equal(got, want) {
		h.Errorf("the calls are %q, want %q", got, want)
	}
}

// wantEvents checks that each new Event contains the corresponding phrase.
func (h *harness) wantEvents(want ...string) {
	h.Helper()
	if got := h.take(&h.events); !slices.EqualFunc(got, want, strings.Contains) {
		h.Errorf("the events are %q, want %q", got, want)
	}
}
