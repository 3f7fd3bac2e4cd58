package kubectlgpu

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// world is an API server with the pod ml/notebook, and that pod's node.
type world struct {
	*testing.T
	kubeconfig string

	mu  sync.Mutex
	pod *corev1.Pod
	// lists has the items of each resource. A resource without an entry does not exist.
	lists map[string][]any
	// named has the objects that can be read by name, under keys such as "nodes/gpu-1".
	named map[string]any
	// forbidden has entries such as "PATCH pods".
	forbidden []string
	// events has all Events so far. Each watch gets all of them, as it does from a real API server.
	events   []corev1.Event
	recorded async.Signal
	// has is what the pod has on the node, and pending says that the node is serving a request.
	has     []api.Attachment
	pending bool
	silent  bool
	// serve answers a new request that has a reply ID. By default, it attaches or detaches what was asked for.
	serve func(annotation.Request)
	// beforePatch runs before the precondition is checked.
	beforePatch func()
	// submitted has each request that was written with a reply ID.
	submitted []request
}

// newPod returns a running pod. Annotations are KEY=VALUE, without the prefix.
func newPod(annotations ...string) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: "notebook", UID: "uid", ResourceVersion: "1", Annotations: map[string]string{}},
		Spec:       corev1.PodSpec{NodeName: "gpu-1", Containers: []corev1.Container{{Name: "main"}}},
		Status:     corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{Name: "main", State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}}}},
	}
	for _, entry := range annotations {
		key, value, _ := strings.Cut(entry, "=")
		pod.Annotations["gpuhotplug.io/"+key] = value
	}
	return pod
}

func gpuFrom(source string) api.Attachment {
	return api.Attachment{Pod: "notebook", PodUID: "uid", Container: "main", Source: source, State: api.StateAttached, GPU: api.GPU{UUID: "GPU-a"}}
}

func newWorld(t *testing.T, annotations ...string) *world {
	w := &world{T: t, pod: newPod(annotations...), lists: map[string][]any{}, named: map[string]any{}, beforePatch: func() {}}
	w.serve = w.scale
	server := httptest.NewServer(w)
	t.Cleanup(server.Close)
	w.kubeconfig = filepath.Join(t.TempDir(), "kubeconfig")
	testenv.Must(t, os.WriteFile(w.kubeconfig, fmt.Appendf(nil, `{"current-context": "test", "clusters": [{"name": "c", "cluster": {"server": %q}}],
		"contexts": [{"name": "test", "context": {"cluster": "c", "namespace": "ml"}}]}`, server.URL), 0o600))
	return w
}

func (w *world) ServeHTTP(out http.ResponseWriter, r *http.Request) {
	out.Header().Set("Content-Type", "application/json")
	path := strings.Split(r.URL.Path, "/")
	resource, name := path[len(path)-1], ""
	if parent := path[len(path)-2]; parent == "pods" || parent == "nodes" || parent == claimResource {
		resource, name = parent, resource
	} else if parent == kube.DRAGroup {
		resource = parent
	}
	if slices.Contains(w.forbidden, r.Method+" "+resource) {
		refuse(out, http.StatusForbidden, metav1.StatusReasonForbidden)
		return
	}
	if r.URL.Query().Has("watch") {
		w.watch(out, r)
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	switch items, exists := w.lists[resource]; {
	case resource == "pods" && name == w.pod.Name && r.Method == http.MethodPatch:
		w.patch(out, r)
	case resource == "pods" && name == w.pod.Name:
		_ = json.NewEncoder(out).Encode(w.pod)
	case w.named[resource+"/"+name] != nil:
		_ = json.NewEncoder(out).Encode(w.named[resource+"/"+name])
	case (resource == gpuattachment.Version || resource == kube.DRAGroup) && exists: // discovery
	case name != "" || !exists:
		refuse(out, http.StatusNotFound, metav1.StatusReasonNotFound)
	default:
		start, _ := strconv.Atoi(r.URL.Query().Get("continue"))
		limit, err := strconv.Atoi(r.URL.Query().Get("limit"))
		if err != nil {
			w.Errorf("%s is listed without a limit", resource)
		}
		var meta metav1.ListMeta
		if items = items[start:]; len(items) > limit {
			items, meta.Continue = items[:limit], strconv.Itoa(start+limit)
		}
		_ = json.NewEncoder(out).Encode(map[string]any{"metadata": meta, "items": items})
	}
}

func refuse(out http.ResponseWriter, code int, reason metav1.StatusReason) {
	out.WriteHeader(code)
	_ = json.NewEncoder(out).Encode(metav1.Status{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}, Status: metav1.StatusFailure, Code: int32(code), Reason: reason, Message: "no",
	})
}

func (w *world) watch(out http.ResponseWriter, r *http.Request) {
	sent := 0
	_ = w.recorded.Until(r.Context(), func() bool {
		w.mu.Lock()
		defer w.mu.Unlock()
		for ; sent < len(w.events); sent++ {
			_ = json.NewEncoder(out).Encode(map[string]any{"type": "ADDED", "object": w.events[sent]})
		}
		_ = http.NewResponseController(out).Flush()
		return false
	})
}

func (w *world) patch(out http.ResponseWriter, r *http.Request) {
	var patch struct {
		Metadata struct {
			ResourceVersion string
			Annotations     map[string]*string
		}
	}
	if err := json.NewDecoder(r.Body).Decode(&patch); err != nil {
		w.Error(err)
	}
	if r.URL.Query().Has("dryRun") {
		_ = json.NewEncoder(out).Encode(w.pod)
		return
	}
	if w.beforePatch(); patch.Metadata.ResourceVersion != w.pod.ResourceVersion {
		refuse(out, http.StatusConflict, metav1.StatusReasonConflict)
		return
	}
	before, lastID := requestOf(w.pod), w.pod.Annotations[annotation.ReplyID]
	for key, value := range patch.Metadata.Annotations {
		if delete(w.pod.Annotations, key); value != nil {
			w.pod.Annotations[key] = *value
		}
	}
	w.touch()
	_ = json.NewEncoder(out).Encode(w.pod)
	switch id := w.pod.Annotations[annotation.ReplyID]; {
	case id == "" || id == lastID || w.silent:
	case maps.Equal(before, requestOf(w.pod)):
		w.reply(annotation.ReasonStatus, "", "place 3 in the queue", api.Result{})
	default:
		w.submitted = append(w.submitted, requestOf(w.pod))
		asked, _ := annotation.Parse(w.pod)
		w.serve(asked)
	}
}

func (w *world) touch() { w.pod.ResourceVersion += "1" }

func (w *world) scale(asked annotation.Request) {
	var result api.Result
	for len(w.has) < asked.Count.Value {
		w.has, result.Attachments = append(w.has, gpuFrom(api.SourceAnnotation)), append(result.Attachments, gpuFrom(api.SourceAnnotation))
	}
	for last := len(w.has) - 1; last >= asked.Count.Value && w.has[last].Source == api.SourceAnnotation; last-- {
		w.has[last].State = api.StateDetached
		w.has, result.Attachments = w.has[:last], append(result.Attachments, w.has[last])
	}
	w.reply(annotation.ReasonServed, "", "", result)
}

func (w *world) reply(reason string, kind api.Kind, message string, result api.Result) {
	text, _ := json.Marshal(annotation.Reply{Attachments: w.has, Pending: w.pending, Result: result})
	info := target.RequestInfo{ReplyID: w.pod.Annotations[annotation.ReplyID], Kind: kind, Final: reason != annotation.ReasonWaiting, Reply: string(text)}
	w.events = append(w.events, corev1.Event{ObjectMeta: metav1.ObjectMeta{Name: newID(), Annotations: info.Annotations()}, Reason: reason, Message: message})
	w.recorded.Broadcast()
}

func (w *world) failWith(reason string, kind api.Kind, message string) {
	w.serve = func(annotation.Request) { w.reply(reason, kind, message, api.Result{}) }
}

// want runs a command, checks its exit status and that its output has each phrase, and returns its stdout.
func (w *world) want(exit int, line string, phrases ...string) string {
	w.Helper()
	return w.wantIn(w.Context(), exit, line, phrases...)
}

func (w *world) wantIn(ctx context.Context, exit int, line string, phrases ...string) string {
	w.Helper()
	var stdout, stderr strings.Builder
	got := Run(ctx, "kubectl-gpu", append(strings.Fields(line), "--kubeconfig", w.kubeconfig), &stdout, &stderr)
	all := stdout.String() + stderr.String()
	if got != exit || slices.ContainsFunc(phrases, func(p string) bool { return !strings.Contains(all, p) }) {
		w.Errorf("%s: got exit %d and %q, want %d and %q", line, got, all, exit, phrases)
	}
	return stdout.String()
}

// describe writes annotations as sorted KEY=VALUE. A random ID is written as NEW.
func describe(annotations map[string]string) string {
	var entries []string
	for key, value := range annotations {
		if len(value) == len(newID()) {
			value = "NEW"
		}
		entries = append(entries, strings.TrimPrefix(key, "gpuhotplug.io/")+"="+value)
	}
	slices.Sort(entries)
	return strings.Join(entries, " ")
}

func (w *world) wantAnnotations(want string) {
	w.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	if got := describe(w.pod.Annotations); got != want {
		w.Errorf("the pod is left with %q, want %q", got, want)
	}
}

func (w *world) wantSubmitted(want ...string) {
	w.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	var got []string
	for _, r := range w.submitted {
		got = append(got, describe(r))
	}
	if !slices.Equal(got, want) {
		w.Errorf("the requests are %q, want %q", got, want)
	}
}
