package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// TestChart follows one Helm release through its life, on a cluster whose second node joins after the install.
// Each step builds on those before it.
func TestChart(t *testing.T) {
	t.Parallel()
	first := testnode.Boot(t, testnode.Flavour{Cgroup: "v2", Driver: "systemd", Chart: true})
	first.PrepareForChart()
	s := &scene{T: t, Node: first, stage: &stage{node: first}}
	s.installChartAsDocumented()

	second := &scene{T: t, Node: first.JoinWith(t, testnode.DRA), stage: s.stage}
	second.PrepareForChart()
	users := []*chartUser{s.newChartUser(), second.newChartUser()}
	for _, step := range []func(s *scene, first, second *chartUser){
		doctorPassesInThePod,
		tokenIsConfinedToItsNode,
		settingsAreReloadedWithTheQueue,
		rollingUpdateLeavesWorkloadsAlone,
		jupyterHubGuideGivesANotebookAGPU,
		drainTakesTheGPUsOfOneNode,
		uninstallKeepsTheReservations,
	} {
		if !t.Run(nameOf(step), func(t *testing.T) { step(&scene{T: t, Node: first.For(t), stage: s.stage}, users[0], users[1]) }) {
			return
		}
	}
}

// chartUser is a pod that holds a hot-plugged GPU on one of the nodes.
type chartUser struct {
	node *testnode.Node
	testnode.Container
	attachment api.Attachment
	holder     holder
}

// newChartUser attaches a GPU as the chart's notes say.
func (s *scene) newChartUser() *chartUser {
	c := s.pod("user", withGlibc)
	answer := testnode.ParseAnswer(s.inDaemonPod("gpuhotplugctl", "-o", "json", "attach", c.Target()))
	a := s.wantServed(answer, 1)[0]
	u := &chartUser{node: s.Node, Container: c, attachment: a, holder: s.hold(c, "hold", device(a))}
	s.on(u).wantStillServed(u)
	return u
}

// on returns the scene for the user's node.
func (s *scene) on(u *chartUser) *scene { return &scene{T: s.T, Node: u.node.For(s.T), stage: s.stage} }

// wantStillServed checks the user's process, access, driver files and reservation.
func (s *scene) wantStillServed(u *chartUser) {
	s.Helper()
	s.wantAlive(u.holder)
	s.wantAccess(u.Container, u.attachment)
	s.must(s.cudaSees(u.Container, 1))
	slave, err := s.Pod(testnode.SlaveNamespace, u.attachment.SlavePod)
	if s.must(err); slave.DeletionTimestamp != nil {
		s.Fatalf("slave pod %s is being deleted", slave.Name)
	}
}

func (s *scene) kubectl(args ...string) testnode.Output {
	return s.Try(append([]string{"kubectl", "--namespace", testnode.SystemNamespace}, args...)...)
}

func (s *scene) inDaemonPod(command ...string) testnode.Output {
	s.Helper()
	return s.kubectl(append([]string{"exec", s.AwaitDaemonPod().Pod, "--"}, command...)...)
}

func (s *scene) awaitPodLog(phrase string) {
	s.Helper()
	s.Await("the pod's log has "+phrase, func() error {
		pod, err := s.DaemonPod()
		if err != nil {
			return err
		}
		if out := s.kubectl("logs", pod.Name); !strings.Contains(out.Stdout, phrase) {
			return errors.New(out.String())
		}
		return nil
	})
}

// runDocumented runs the shell blocks under a heading of a page, from the root of the checkout.
func (s *scene) runDocumented(file, heading string) (output string) {
	s.Helper()
	for _, block := range testnode.ShellBlocks(s.T, file, heading) {
		output += s.Sh(`cd "$1"; CHART=packaging/helm/gpuhotplug; exec 2>&1; `+block, s.Checkout) + "\n"
	}
	return output
}

func (s *scene) installChartAsDocumented() {
	s.wantText(s.runDocumented("docs/helm.md", "## Install"), "gpuhotplugctl doctor", "takes no GPU back", " 0 fail")
	secrets := s.kubectl("get", "secrets", "--output", "jsonpath={.items[*].type}")
	s.must(equal("the Secrets", strings.Fields(secrets.Stdout), []string{"helm.sh/release.v1"}))
}

func doctorPassesInThePod(s *scene, _, second *chartUser) {
	s = s.on(second)
	doctor := s.inDaemonPod("gpuhotplugctl", "doctor", second.Target())
	if doctor.Exit != 0 || !strings.Contains(doctor.Stdout, " 0 warn, 0 fail") {
		s.Error(doctor)
	}
	s.wantText(s.inDaemonPod("gpuhotplugd", "--check-config").Stdout, "valid")
	s.awaitPodLog("audit=true")

	// With the daemon down, doctor runs the daemon's program on the node, and gives advice for a pod.
	pod := s.AwaitDaemonPod().Pod
	start := s.untilEnd(s.KillDaemon())
	down := s.kubectl("exec", pod, "--", "gpuhotplugctl", "doctor").String() + s.kubectl("exec", pod, "--", "gpuhotplugctl", "list").String()
	s.wantText(down, "does not answer", "knows this node as "+s.Node.Name, "kubectl -n gpuhotplug-system logs "+pod)
	if regexp.MustCompile(`(system|journal)ctl`).MatchString(down) {
		s.Errorf("got advice for systemd: %s", down)
	}
	start()
	s.AwaitReady()
	s.wantStillServed(second)
}

func tokenIsConfinedToItsNode(s *scene, first, second *chartUser) {
	asAccount := func(token string) testnode.Caller {
		s.Sh(`cp "$1" /tmp/pod.conf; kubectl --kubeconfig /tmp/pod.conf config set-credentials test --token "$2"`, testnode.AdminKubeconfig, token)
		return s.As("/tmp/pod.conf")
	}
	pod := asAccount(s.Exec("cat", fmt.Sprintf("/proc/%d/root/var/run/secrets/kubernetes.io/serviceaccount/token", s.AwaitDaemonPod().PID)))
	unbound := asAccount(s.Exec("kubectl", "--namespace", testnode.SystemNamespace, "create", "token", testnode.Daemon))
	touch := func(caller testnode.Caller, slave string) []error {
		patch := map[string]any{"metadata": map[string]any{"labels": map[string]string{"touched": "yes"}}}
		return []error{
			caller(http.MethodPost, slavePods+dryRun, s.copyOfSlave(slave), nil),
			caller(http.MethodPatch, slavePods+"/"+slave+dryRun, patch, nil),
			caller(http.MethodDelete, slavePods+"/"+slave+dryRun, nil, nil),
		}
	}
	s.must(errors.Join(touch(pod, first.attachment.SlavePod)...))
	for _, err := range slices.Concat(touch(pod, second.attachment.SlavePod), touch(unbound, first.attachment.SlavePod)) {
		s.wantRefusal(err, "only its own slave pods")
	}
	s.wantRefusal(pod(http.MethodGet, "/api/v1/namespaces/"+testnode.SystemNamespace+"/secrets", nil, nil), "forbidden")
}

// syncDaemonPods changes the pods, which makes the kubelet update their ConfigMap volumes now and not within a minute.
func (s *scene) syncDaemonPods() {
	s.Exec("kubectl", "--namespace", testnode.SystemNamespace, "annotate", "--overwrite", "pods", "--all", "test/sync="+time.Now().Format("150405.000"))
}

func settingsAreReloadedWithTheQueue(s *scene, _, second *chartUser) {
	s = s.on(second)
	hog, waiter := s.pod("hog"), s.pod("waiter")
	s.attach(hog, count(s.GPUs-1))
	pid := s.Sh(s.DaemonPIDScript())
	answer := s.background("attach", waiter.Target(), "--wait=10m")
	s.awaitQueue(waiter)
	setChart := func(values ...string) {
		s.SetChart(values...)
		s.syncDaemonPods()
	}

	s.wantText(s.Helm("upgrade", "--set", "config.slave_pod.memroy=48Mi").String(), "exit 1", "memroy")
	setChart("config.slave_pod.memory=48Mi", "config.self_service.namespaces={default}")
	s.awaitPodLog("slave_pod.memory")
	setChart("config.slave_pod.memory=1Ki", "config.self_service.namespaces={default}")
	s.awaitPodLog("config.toml:5: slave_pod.memory")
	s.awaitQueue(waiter)

	s.detach(hog)
	slave, err := s.Pod(testnode.SlaveNamespace, s.wantServed(answer(), 1)[0].SlavePod)
	s.must(err)
	s.must(equal("the slave pod's memory", []string{slave.Spec.Containers[0].Resources.Limits.Memory().String()}, []string{"48Mi"}))
	s.detach(waiter)
	s.ask(hog, "gpus=1")
	s.awaitGPUCount(hog, 1)
	s.ask(hog, "gpus=0")
	s.awaitGPUCount(hog, 0)
	s.must(equal("the daemon's PID", []string{s.Sh(s.DaemonPIDScript())}, []string{pid}))
	s.SetChart()
	s.runDocumented("docs/helm.md", "## Change settings")
	s.runDocumented("docs/helm.md", "## Upgrade")
	s.wantText(s.kubectl("get", "configmap", testnode.Daemon, "--output", "jsonpath={.data}").Stdout, "research")
}

func rollingUpdateLeavesWorkloadsAlone(s *scene, first, second *chartUser) {
	var checks []func()
	for _, u := range []*chartUser{first, second} {
		s := s.on(u)
		old, hadNoGap := s.AwaitDaemonPod(), s.watch(u.Container, device(u.attachment))
		s.Exec("ctr", "--namespace", "k8s.io", "image", "tag", testnode.Image, "localhost/gpuhotplug:next")
		checks = append(checks, func() {
			if s.AwaitDaemonPod().PodUID == old.PodUID {
				s.Error("the pod was not replaced")
			}
			hadNoGap()
			s.wantStillServed(u)
			s.wantBusy(s.Ctl("detach", u.Target()), u.holder.of(u.attachment))
		})
	}
	s.SetChart("image.tag=next")
	s.Exec("kubectl", "--namespace", testnode.SystemNamespace, "rollout", "status", "daemonset/gpuhotplugd")
	for _, check := range checks {
		check()
	}
}

func drainTakesTheGPUsOfOneNode(s *scene, first, second *chartUser) {
	drained := s.on(second)
	daemon := drained.AwaitDaemonPod()
	s.Exec("kubectl", "drain", drained.Node.Name, "--ignore-daemonsets", "--force") // --force is for the test's bare pods
	drained.Await("the drained node has no attachment", func() error {
		if listed, err := drained.list(); err != nil || len(listed) > 0 {
			return errors.Join(err, fmt.Errorf("it has %+v", listed))
		}
		return nil
	})
	drained.wantEnded(second.holder)
	s.must(equal("the daemon's pod", []string{drained.AwaitDaemonPod().ID}, []string{daemon.ID}))
	s.wantStillServed(first)
}

func uninstallKeepsTheReservations(s *scene, first, _ *chartUser) {
	s.wantText(s.Exec("helm", "uninstall", testnode.Release, "--namespace", testnode.SystemNamespace), "kept", "[Namespace] gpuhotplug")
	s.awaitNoDaemonPod()
	s.wantStillServed(first)
	rival := s.create("rival", testnode.WithGPUs(s.GPUs))
	s.awaitPodStatus(rival.Namespace, rival.Name, "the scheduler counts the GPU as taken", func(status corev1.PodStatus) bool {
		return slices.ContainsFunc(status.Conditions, func(c corev1.PodCondition) bool { return strings.Contains(c.Message, "Insufficient nvidia.com/gpu") })
	})
	s.removePod(rival)

	// A new install takes over, and the documented steps then remove everything.
	s.SetChart()
	s.AwaitDaemonPod()
	s.wantBusy(s.Ctl("detach", first.Target()), first.holder.of(first.attachment))
	s.kill(first.holder.pid)
	s.Exec("kubectl", "--namespace", testnode.SystemNamespace, "rollout", "status", "daemonset/gpuhotplugd")
	s.runDocumented("docs/helm.md", "### Remove everything")
	s.wantAccess(first.Container)
	all := s.Exec("kubectl", "get", "--output", "name", "namespaces,crds,priorityclasses,clusterroles,clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings")
	s.must(equal("the objects that are left", regexp.MustCompile(`.*gpuhotplug.*`).FindAllString(all, -1), nil))
}

func (s *scene) awaitNoDaemonPod() {
	s.Helper()
	s.Await("the chart has no pod on the node", func() error {
		pods, err := s.Pods(testnode.SystemNamespace)
		if slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return pod.Spec.NodeName == s.Node.Name }) {
			return errors.New("it has one")
		}
		return err
	})
}
