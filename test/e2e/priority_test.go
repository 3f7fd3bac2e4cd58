package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

func isPlaceholder(pod corev1.Pod) bool { return pod.Annotations["gpuhotplug.io/placeholder"] != "" }

// awaitPlaceholders waits until there are this many, and the scheduler has tried each.
func (s *scene) awaitPlaceholders(want int) {
	s.Helper()
	s.awaitPods(testnode.SlaveNamespace, "placeholders", want, func(pod corev1.Pod) bool {
		return isPlaceholder(pod) && (want == 0 || len(pod.Status.Conditions) > 0)
	})
}

func (s *scene) awaitPods(namespace, what string, want int, match func(corev1.Pod) bool) {
	s.Helper()
	s.Await(fmt.Sprintf("there are %d %s", want, what), func() error {
		pods, err := s.Pods(namespace)
		var names []string
		for _, pod := range pods {
			if match(pod) {
				names = append(names, pod.Name)
			}
		}
		if err == nil && len(names) != want {
			err = fmt.Errorf("got %v", names)
		}
		return err
	})
}

// pendingGPUPod creates an ordinary pod that wants a GPU, and waits until the scheduler has refused it and no longer backs off.
func (s *scene) pendingGPUPod() *corev1.Pod {
	pod := s.create("pending", testnode.WithGPUs(1))
	s.awaitPodStatus(pod.Namespace, pod.Name, "lacks GPUs", lacksGPUs)
	outlastSchedulerBackoff()
	return pod
}

// outlastSchedulerBackoff sleeps, because nothing shows when the first back-off of 1 s ends. The scheduler rounds it up to a second.
func outlastSchedulerBackoff() { time.Sleep(2 * time.Second) }

func (s *scene) wantPending(pod *corev1.Pod) {
	s.Helper()
	now, err := s.Pod(pod.Namespace, pod.Name)
	if s.must(err); now.Spec.NodeName != "" {
		s.Errorf("%s has got a GPU", pod.Name)
	}
}

func waitingRequestBeatsAPendingPod(s *scene) {
	jobs := []testnode.Container{s.pod("job", testnode.WithGPUs(1)), s.pod("job", testnode.WithGPUs(free-1))}
	c, pending := s.pod("waiter"), s.pendingGPUPod()
	answer := s.background("attach", c.Target(), count(free), "--wait=10m")
	s.awaitPlaceholders(free)
	outlastSchedulerBackoff()
	s.DiscardPod(jobs[0].Namespace, jobs[0].Pod)
	s.awaitPods(testnode.SlaveNamespace, "placeholders with a GPU", 1, func(pod corev1.Pod) bool { return isPlaceholder(pod) && pod.Spec.NodeName != "" })
	s.wantPending(pending)
	time.Sleep(10 * time.Second) // the other placeholders have been refused again, perhaps several times, and this is the longest back-off
	outlastSchedulerBackoff()
	s.DiscardPod(jobs[1].Namespace, jobs[1].Pod)
	s.wantOnly(c, s.wantServed(answer(), free)...)
	s.wantPending(pending)
	s.detach(c)
	s.AwaitPod(pending)
}

func detachedGPUGoesToTheWaitingRequest(s *scene) {
	owner, c := s.pod("owner"), s.pod("waiter")
	owned := s.attach(owner, count(free))
	pending := s.pendingGPUPod()
	answer := s.background("attach", c.Target(), "--wait=10m")
	s.awaitQueue(c)
	s.detach(owner, "--gpu", owned[0].GPU.UUID)
	got := s.wantServed(answer(), 1)
	s.wantAccess(c, got...)
	s.wantAccess(owner, owned[1:]...)
	s.wantPending(pending)
	s.wantText(s.Exec("kubectl", "get", "pod", "-n", testnode.SlaveNamespace, got[0].SlavePod, "-o", "jsonpath={.metadata.annotations}"), c.PodUID)
	s.DiscardPod(pending.Namespace, pending.Name)
	s.detach(c)
	s.detach(owner)
}

// recipe returns the block in one language from the manual's recipe.
func (s *scene) recipe(language string) string {
	text, err := os.ReadFile(filepath.Join(s.Checkout, "docs/priorities.md"))
	s.must(err)
	return regexp.MustCompile("(?s)```" + language + "\n(.*?)```").FindStringSubmatch(string(text))[1]
}

func (s *scene) followPriorityRecipe() {
	before := s.Exec("cat", packagedConfig) + "\n"
	s.reloadConfig(s.recipe("toml"))
	s.Sh(s.recipe("sh"))
	s.Cleanup(func() {
		s.Exec("kubectl", "delete", "priorityclass", "batch")
		s.reloadConfig(before)
	})
}

func notebookPreemptsABatchJob(s *scene) {
	s.followPriorityRecipe()
	s.WriteFile("/tmp/job.yaml", strings.Replace(s.recipe("yaml"), "IMAGE", testnode.BareImage, 1))
	s.Exec("kubectl", "create", "-f", "/tmp/job.yaml")
	defer s.Exec("kubectl", "delete", "-f", "/tmp/job.yaml", "--cascade=foreground")
	awaitBatch := func(running int) {
		s.Helper()
		s.awaitPods("default", "running batch pods", running, func(pod corev1.Pod) bool {
			return pod.Spec.PriorityClassName == "batch" && pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil
		})
	}
	awaitBatch(free)
	notebook := s.pod("notebook", onDemand(1), s.plainImage())
	start := time.Now()
	s.wantText(s.ExecIn(notebook, "/cuda-app", "-d"), "1")
	s.measured("a first CUDA call that preempts", time.Since(start))
	s.awaitGPUCount(notebook, 1)
	awaitBatch(free - 1)

	c := s.pod("operator")
	s.wantError(s.Ctl("attach", c.Target(), count(free)), api.ErrInsufficient) // it could preempt only some of what it needs
	awaitBatch(free - 1)
	s.wantAccess(c, s.attach(c, count(2))...)
	awaitBatch(free - 3)
	s.detach(c)
	s.detach(notebook, "--force")
	awaitBatch(free)
	s.wantText(s.Exec("kubectl", "get", "job", "sweep", "-o", "jsonpath=failed: {.status.failed}."), "failed: .")
}

func preemptedReservationIsReclaimed(s *scene) {
	s.followPriorityRecipe()
	low := s.pod("low", func(pod *corev1.Pod) { pod.Spec.PriorityClassName = "batch" })
	s.pod("job", testnode.WithGPUs(free-1))
	attached, holder := s.attachHeld(low)
	s.wantText(s.Exec("kubectl", "get", "pod", "-n", testnode.SlaveNamespace, attached[0].SlavePod, "-o", "jsonpath={.spec.priority} {.spec.preemptionPolicy}"), "-10 Never")
	winner := s.create("winner", testnode.WithGPUs(1))
	s.awaitEvent(low, "GPUReclaimed", attached[0].GPU.UUID)
	s.AwaitPod(winner)
	s.wantEnded(holder)
	s.wantOnly(low)
}
