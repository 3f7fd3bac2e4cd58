package selfservice

import (
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
)

func TestAMistypedKeyGetsAHint(t *testing.T) {
	for entry, want := range map[string]string{
		"gpu=1":                                 "rename it to gpuhotplug.io/gpus",
		"GPUs=1":                                "rename it to gpuhotplug.io/gpus",
		"idle_policy=compute":                   "rename it to gpuhotplug.io/idle-policy",
		"gpu-hotplug.io/gpus=1":                 "rename it to gpuhotplug.io/gpus",
		"gpuhotplug/gpus=1":                     "rename it to gpuhotplug.io/gpus",
		"on-demand=1":                           "resources.limits",
		"count=1":                               "use one of gpuhotplug.io/gpus, ",
		"gpuhotplug-tools.example.com/owner=me": "",
		"ttl=1h":                                "",
		"example.com/gpuhotplug=":               "",
	} {
		if got := annotation.Hint(newPod("ml/a", entry)); !strings.Contains(got, want) || (got == "") != (want == "") {
			t.Errorf("%s: got %q, want %q", entry, got, want)
		}
	}
	labelled := newPod("ml/a")
	labelled.Labels = map[string]string{annotation.GPUs: "1"}
	if got := annotation.Hint(labelled); !strings.Contains(got, "make it an annotation") {
		t.Errorf("a label: got %q", got)
	}
}

func TestAHintIsRecordedOnceAndDoesNotStopTheRequest(t *testing.T) {
	simulate(t, func(h *harness) {
		h.put(newPod("ml/a", "gpu=1"))
		h.wantEvents(`GPURequestWarning the annotation "gpuhotplug.io/gpu" has no effect: rename it to gpuhotplug.io/gpus`)
		h.put(newPod("ml/a", "gpu=1", "gpus=1", "ttl=1d"))
		time.Sleep(time.Hour)
		h.wantEvents()
		if calls := h.take(&h.calls); !slices.Contains(calls, "uid-a=1") {
			t.Errorf("the calls are %q", calls)
		}
	})
}

func TestExplainSaysWhyAPodIsNotServed(t *testing.T) {
	simulate(t, func(h *harness) {
		explains := func(pod *corev1.Pod, want ...string) {
			t.Helper()
			h.put(pod)
			if got := h.service.Explain(pod); !slices.EqualFunc(got, want, strings.Contains) {
				t.Errorf("%s: got %q, want %q", pod.Name, got, want)
			}
		}
		explains(newPod("ml/served", "gpus=1"))
		explains(newPod("ml/typo", "gpu=1"), "rename it")
		explains(newPod("ml/greedy", "gpus=3"), "limit of 2")
		explains(newPod("web/stranger", "gpus=1"), "namespace web may not ask")
		h.respondWith(api.Result{}, api.Errorf(api.ErrUnsupported, "it is a sandbox"))
		explains(newPod("ml/kata", "gpus=1"), "refused: it is a sandbox")
		h.respondWith(api.Result{}, nil)
		explains(newPod("ml/kata"))
		explains(newPod("gpuhotplug/slave", "terms={}"))
		h.pods.Broken(api.Errorf(api.ErrUnavailable, "the connection was refused"))
		explains(newPod("ml/unseen", "gpus=1"), "the connection was refused")
		h.reload(func(s *config.SelfService) { s.Namespaces, s.NamespaceSelector = nil, "" })
		explains(newPod("ml/late", "gpus=1"), "ignored")
	})
}
