package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

const editorKubeconfig = "/tmp/editor.conf"

// editor creates a pod in the namespace ml, and an account that has only the role edit there.
func (s *scene) editor(role string) testnode.Container {
	s.Helper()
	c := s.pod(role, s.tenant("ml"))
	if s.Try("test", "-e", editorKubeconfig).Exit == 0 {
		return c
	}
	s.Sh(`kubectl -n ml create serviceaccount editor; kubectl -n ml create rolebinding editor --clusterrole edit --serviceaccount ml:editor`)
	s.asAccount("ml", "editor")
	s.Sh(`mv /tmp/account.conf "$1"; kubectl --kubeconfig "$1" config set-context --current --namespace ml
		ln -s "$2"/kubectl-gpu "$2"/kubectl_complete-gpu /usr/local/bin/`, editorKubeconfig, filepath.Join(s.Checkout, "bin"))
	s.Await("the role is in force", func() error { return failureOf(s.plugin("list")) })
	return c
}

func failureOf(out testnode.Output) error {
	if out.Exit != 0 {
		return errors.New(out.String())
	}
	return nil
}

func pluginCommand(args ...string) []string {
	return append([]string{"env", "KUBECONFIG=" + editorKubeconfig, "kubectl", "gpu"}, args...)
}

func (s *scene) plugin(args ...string) testnode.Output { return s.Try(pluginCommand(args...)...) }

// pluginAnswer runs a command that talks to the node, and allows for a busy machine.
func (s *scene) pluginAnswer(args ...string) testnode.Answer {
	return testnode.ParseAnswer(s.plugin(append(args, "-o", "json", "--reply-timeout", "1min")...))
}

// pluginChanges runs a command that must succeed and change this many GPUs.
func (s *scene) pluginChanges(want int, args ...string) []api.Attachment {
	s.Helper()
	answer := s.pluginAnswer(args...)
	if answer.Exit != 0 || len(answer.Attachments) != want {
		s.Fatalf("kubectl gpu %s: got %v, want %d GPUs", strings.Join(args, " "), answer, want)
	}
	return answer.Attachments
}

// startPlugin returns the PID of a command in the node, and a function that waits for its answer.
func (s *scene) startPlugin(args ...string) (pid func() string, answer func() testnode.Answer) {
	const pidFile = "/tmp/plugin.pid"
	done := make(chan testnode.Output, 1)
	command := append([]string{"sh", "-c", `echo $$ >"$0"; exec "$@"`, pidFile}, pluginCommand(append(args, "-o", "json", "--reply-timeout", "1min")...)...)
	go func() { done <- s.Try(command...) }()
	return func() string { return s.Exec("cat", pidFile) }, func() testnode.Answer { return testnode.ParseAnswer(<-done) }
}

func (s *scene) awaitExplanation(c testnode.Container, phrases ...string) {
	s.Helper()
	s.Await(fmt.Sprintf("explain says %q", phrases), func() error {
		out := s.plugin("explain", c.Pod)
		if out.Exit != 0 || slices.ContainsFunc(phrases, func(p string) bool { return !strings.Contains(out.Stdout, p) }) {
			return errors.New(out.String())
		}
		return nil
	})
}

// wantRequest checks the pod's count, and that the plugin's temporary annotations have gone.
func (s *scene) wantRequest(c testnode.Container, gpus string) {
	s.Helper()
	var pod corev1.Pod
	s.must(s.API(http.MethodGet, testnode.PodPath(c.Namespace, c.Pod), nil, &pod))
	if a := pod.Annotations; a["gpuhotplug.io/gpus"] != gpus || a["gpuhotplug.io/wait"] != "" || a["gpuhotplug.io/reply-id"] != "" {
		s.Errorf("want a request for %q GPUs, got %v", gpus, a)
	}
}

func pluginAttachesRenewsAndDetaches(s *scene) {
	c := s.editor("notebook")
	s.awaitExplanation(c, "does not ask", "kubectl gpu attach")
	start := time.Now()
	first := s.pluginChanges(1, "attach", "pod/"+c.Pod, "--ttl", "2H")
	s.measured("kubectl gpu attach", time.Since(start))
	s.wantOnly(c, first...)
	both := append(first, s.pluginChanges(1, "attach", c.Pod, "--ttl", "30min")...)
	s.wantOnly(c, both...)
	wantLeases := func(want ...string) {
		s.Helper()
		var got []string
		for _, a := range s.awaitGPUCount(c, 2) {
			got = append(got, time.Until(a.ExpiresAt).Round(30*time.Minute).String())
		}
		s.must(equal("leases", got, want))
	}
	wantLeases("2h0m0s", "30m0s")
	s.pluginChanges(2, "renew", c.Pod, "--ttl", "1d")
	wantLeases("24h0m0s", "24h0m0s")
	s.Await("list shows both GPUs", func() error {
		return equal("GPUs", uuids(testnode.ParseAnswer(s.plugin("list", "-o", "json")).Attachments), uuids(both))
	})
	s.wantText(s.Exec("env", "KUBECONFIG="+editorKubeconfig, "kubectl", "__complete", "gpu", "detach", "note"), c.Pod)

	s.pluginChanges(2, "detach", c.Pod, "--dry-run")
	h := s.hold(c, "hold", device(first[0]))
	s.wantError(s.pluginAnswer("detach", c.Pod), api.ErrBusy, fmt.Sprintf("PID %d ", h.containerPID))
	s.wantRequest(c, "2")
	s.wantOnly(c, both...)
	s.Exec("kill", "-KILL", strconv.Itoa(h.pid))
	s.Await("the holder has ended", func() error {
		if s.Alive(h.pid) {
			return errors.New("it is alive")
		}
		return nil
	})
	s.pluginChanges(2, "detach", c.Pod)
	s.wantOnly(c)
	s.wantRequest(c, "")
}

func pluginReturnsRefusalsAndLeavesNoRequest(s *scene) {
	c, other := s.editor("notebook"), s.pod("secret")
	s.wantError(s.pluginAnswer("attach", c.Pod, "--count", "010"), api.ErrDenied, `"10"`, "limit of 2")
	s.wantError(s.pluginAnswer("attach", other.Target()), api.ErrDenied, "may not get pods in namespace default")
	s.wantError(testnode.ParseAnswer(s.plugin("nodes", "-o", "json")), api.ErrDenied, "may not list nodes")

	s.attach(other, count(free))
	refused := s.pluginAnswer("attach", c.Pod)
	if s.wantError(refused, api.ErrInsufficient, "--wait"); strings.Contains(refused.Stdout, other.Pod) {
		s.Errorf("the refusal names another tenant's pod: %v", refused)
	}
	s.wantError(s.pluginAnswer("attach", c.Pod, "--wait", "1s"), api.ErrInsufficient, "waited for 1s")
	s.wantRequest(c, "")
	s.awaitExplanation(c, "last request was not served")
	s.detach(other)

	byOperator := s.attach(c)
	s.wantError(s.pluginAnswer("renew", c.Pod, "--ttl", "1h"), api.ErrDenied, "from an operator")
	s.wantOnly(c, append(byOperator, s.pluginChanges(1, "attach", c.Pod)...)...)
	s.pluginChanges(1, "detach", c.Pod)
	s.wantOnly(c, byOperator...)
	s.detach(c)
}

func pluginWaitsAndIsInterrupted(s *scene) {
	c, other := s.editor("notebook"), s.pod("other")
	s.attach(other, count(free))
	pid, answer := s.startPlugin("attach", c.Pod, "--wait", "1h")
	s.awaitExplanation(c, "is waiting for 1 GPU")
	s.Await("nodes shows the request", func() error {
		type usage struct{ Allocatable, HotPlugged, Free, Waiting int }
		var got struct{ Nodes []usage }
		s.must(json.Unmarshal([]byte(s.Exec("kubectl", "gpu", "nodes", "-o", "json", "--kubeconfig", testnode.AdminKubeconfig)), &got))
		if want := []usage{{Allocatable: free + 1, HotPlugged: free + 1, Waiting: 1}}; !slices.Equal(got.Nodes, want) {
			return fmt.Errorf("got %+v, want %+v", got.Nodes, want)
		}
		return nil
	})
	s.Exec("kill", "-INT", pid())
	s.wantError(answer(), api.ErrUnavailable, "withdrawn")
	s.wantRequest(c, "")
	s.awaitExplanation(c, "does not ask")

	_, answer = s.startPlugin("attach", c.Pod, "--wait", "1h", "--count", "2")
	s.awaitEvent(c, "GPURequestWaiting", "waiting for 2 GPUs")
	s.detach(other)
	got := answer()
	if got.Exit != 0 || len(got.Attachments) != 2 {
		s.Fatalf("got %v", got)
	}
	s.wantOnly(c, got.Attachments...)
	s.wantText(got.Stderr, "waiting for 2 GPUs")
	s.pluginChanges(2, "detach", c.Pod)
}

func pluginStopsAtAQuota(s *scene) {
	first, second := s.editor("first"), s.editor("second")
	s.limit("ml", 1)
	s.pluginChanges(1, "attach", first.Pod)
	s.wantError(s.pluginAnswer("attach", second.Pod), api.ErrDenied, "ResourceQuota gpus")

	_, answer := s.startPlugin("attach", second.Pod, "--wait", "1h")
	s.awaitExplanation(second, "request is waiting", "Quota gpus has no room")
	s.pluginChanges(1, "detach", first.Pod)
	got := answer()
	s.wantText(got.Stderr, "ResourceQuota gpus")
	s.wantOnly(second, got.Attachments...)
	s.pluginChanges(1, "detach", second.Pod)
}

func pluginExplainsAnEndedLease(s *scene) {
	c := s.editor("notebook")
	s.pluginChanges(1, "attach", c.Pod, "--ttl", "1s")
	s.awaitOnly(c)
	s.awaitExplanation(c, "lease has ended")
	s.wantError(s.pluginAnswer("renew", c.Pod, "--ttl", "1h"), api.ErrNotFound, "no lease to renew")
	again := s.pluginChanges(1, "attach", c.Pod)
	if s.wantOnly(c, again...); time.Until(again[0].ExpiresAt).Round(time.Hour) != 8*time.Hour {
		s.Errorf("want the default lease, got %+v", again[0])
	}
	s.pluginChanges(1, "detach", c.Pod)
}

func pluginGivesUpOnASilentNode(s *scene) {
	c := s.editor("notebook")
	s.reloadConfig("")
	defer s.configureSelfService()
	s.wantError(testnode.ParseAnswer(s.plugin("attach", c.Pod, "-o", "json", "--reply-timeout", "1s")), api.ErrUnavailable, "self-service is off")
	s.wantRequest(c, "")
}
