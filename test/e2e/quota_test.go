package e2e

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

func TestQuotasAndPriorities(t *testing.T) {
	plan{
		shared: []scenario{
			// These come first, because a quota works only some time after the CRD is installed.
			objectsShowWhoHasAndWaitsForWhat,
			waitingRequestBeatsAPendingPod,
			detachedGPUGoesToTheWaitingRequest,
			notebookPreemptsABatchJob,
			preemptedReservationIsReclaimed,

			quotaCapsEveryWayOfAsking,
			quotaHoldsWhileItsStatusIsTooLow,
			deletingAPodsObjectsGetsNoGPUBeyondTheQuota,
			objectsAreRepairedAndNeverDelayARevocation,
			quotaIsExactAcrossNodes,
			daemonWorksWithoutTheCRD,
		},
	}.run(t)
}

// objects returns the GPUAttachments of a namespace, or of all for "".
func (s *scene) objects(namespace string) ([]gpuattachment.GPUAttachment, error) {
	var list gpuattachment.List
	err := s.API(http.MethodGet, gpuattachment.Path(namespace), nil, &list)
	return list.Items, err
}

// objectsMatchLedger returns an error unless this node has exactly one object for each attachment, with its pod and state.
func (s *scene) objectsMatchLedger() error {
	objects, err := s.objects("")
	if errors.Is(err, testnode.ErrNotFound) {
		return nil // the cluster has no CRD
	}
	listed, listErr := s.Client().List(s.Context(), api.ListRequest{})
	var got, want []string
	for _, o := range objects {
		if o.Spec.NodeName == s.Node.Name {
			got = append(got, fmt.Sprint(o.Namespace, o.Spec.PodName, o.Status.ID, o.Status.State, o.Status.GPU.UUID))
		}
	}
	for _, a := range listed.Attachments {
		want = append(want, fmt.Sprint(a.Namespace, a.Pod, a.ID, a.State, a.GPU.UUID))
	}
	return errors.Join(err, listErr, equal("GPUAttachments", got, want))
}

// awaitObjects waits until a namespace has objects in exactly these states.
func (s *scene) awaitObjects(namespace string, states ...string) (objects []gpuattachment.GPUAttachment) {
	s.Helper()
	s.Await(fmt.Sprintf("%s has the objects %v", namespace, states), func() (err error) {
		objects, err = s.objects(namespace)
		var got []string
		for _, o := range objects {
			got = append(got, string(o.Status.State))
		}
		return errors.Join(err, equal("states", got, states))
	})
	return objects
}

// limit gives a namespace the quota of the manual, with another number, until the scenario ends.
func (s *scene) limit(namespace string, gpus int) {
	s.Helper()
	command := strings.NewReplacer("--namespace ml", "--namespace "+namespace, "=2", "="+strconv.Itoa(gpus)).Replace(s.block("docs/quotas.md", "## Cap a namespace"))
	path := "/api/v1/namespaces/" + namespace + "/resourcequotas/gpus"
	remove := func() { s.Exec("kubectl", "delete", "quota", "gpus", "--namespace", namespace, "--ignore-not-found") }
	s.Cleanup(remove)
	var quota corev1.ResourceQuota
	s.Await("the quota counts the objects", func() error {
		// A quota that was created before the controller knew the CRD would stay unknown for minutes.
		if err := s.API(http.MethodGet, path, nil, &quota); errors.Is(err, testnode.ErrNotFound) || len(quota.Status.Hard) > 0 && len(quota.Status.Used) == 0 {
			remove()
			s.Sh(command)
		} else if len(quota.Status.Used) > 0 {
			return nil
		}
		return fmt.Errorf("its status is %+v", quota.Status)
	})
}

func (s *scene) asEditorOf(namespace string, args ...string) testnode.Output {
	s.Try("kubectl", "create", "rolebinding", "user-editor", "--clusterrole=edit", "--user=editor", "--namespace", namespace) // it may exist
	return s.Try(append([]string{"kubectl", "--as=editor", "--namespace", namespace}, args...)...)
}

func objectsShowWhoHasAndWaitsForWhat(s *scene) {
	in := s.tenant("ml")
	s.reloadConfig(selfServiceConfig + "[chargeback]\nlabels = [\"team\"]\n")
	defer s.configureSelfService()
	c := s.pod("notebook", in, func(pod *corev1.Pod) { pod.Labels = map[string]string{"team": "vision", "other": "x"} })
	rival := s.pod("rival")
	s.attach(rival, count(free-1))
	a := s.attach(c, "--ttl=1h")[0]
	answer := s.background("attach", c.Target(), "--wait=10m")
	for _, o := range s.awaitObjects("ml", "attached", "waiting") {
		if o.Labels["team"] != "vision" || o.Labels["other"] != "" || len(o.OwnerReferences) != 1 || string(o.OwnerReferences[0].UID) != c.PodUID {
			s.Errorf("the object's metadata is %+v", o.ObjectMeta)
		}
	}
	s.wantText(s.Sh(s.block("docs/quotas.md", "# Quotas")),
		c.Pod, rival.Pod, s.Node.Name, a.GPU.UUID, "attached", "waiting", "socket", a.ExpiresAt.Format("2006-01-02T15:04:05Z"))
	var table string
	s.Await("a tenant can read its own objects", func() error {
		out := s.asEditorOf("ml", "get", "gpuattachments", "-o", "wide")
		if table = out.Stdout; out.Exit != 0 {
			return errors.New(out.String())
		}
		return nil
	})
	if s.wantText(table, "too few of the node's GPUs are free"); strings.Contains(table, rival.Pod) {
		s.Errorf("a tenant sees another's pod:\n%s", table)
	}
	s.wantText(s.asEditorOf("ml", "get", "gpuattachments", "-A").Stderr, "forbidden")
	s.wantText(s.asEditorOf("ml", "delete", "gpuattachments", "--all").Stderr, "forbidden")
	s.detach(rival)
	s.wantServed(answer(), 1)
	s.awaitObjects("ml", "attached", "attached")
	s.detach(c)
}

func quotaCapsEveryWayOfAsking(s *scene) {
	in := s.tenant("ml")
	s.reloadConfig(selfServiceConfig + "[on_demand]\noversubscription = 4\n")
	defer s.configureSelfService()
	s.limit("ml", 2)
	c, near, outsider, notebook := s.pod("first", in), s.pod("near", in), s.pod("outsider"), s.pod("notebook", in, onDemand(1))
	const quota = "ResourceQuota gpus"
	s.wantError(s.Ctl("attach", c.Target(), count(3)), api.ErrDenied, quota, "total of 2")
	s.attach(c, count(2))
	s.wantError(s.Ctl("attach", near.Target()), api.ErrDenied, quota)
	s.wantError(s.Ctl("attach", near.Target(), "--dry-run"), api.ErrDenied, quota)
	s.wantError(s.Ctl("attach", near.Target(), "--wait=1s"), api.ErrDenied, "in vain", quota)
	s.wantError(s.Ctl("scale", near.Target(), count(1)), api.ErrDenied, quota)
	s.attach(outsider)
	s.wantError(s.Ctl("move", outsider.Target(), near.Target()), api.ErrDenied, quota)
	s.wantText(s.TryIn(notebook, "/.gpuhotplug/gpu", "attach", "--wait=1s").Stderr, quota)

	s.ctl("move", c.Target(), near.Target()) // within the namespace it needs no room
	s.Await("the objects follow the move", s.objectsMatchLedger)
	for range 3 { // room is free for a request that follows a detach at once
		s.detach(near)
		s.attach(near, count(2))
	}

	s.ask(c, "gpus=1")
	s.awaitEvent(c, "GPURequestWaiting", quota)
	answer := s.background("attach", outsider.Target(), "--wait=10m")
	s.wantServed(answer(), 1) // a request that waits for its quota holds no GPU
	s.ctl("scale", near.Target(), count(1))
	s.awaitGPUCount(c, 1)
	s.detach(near)
	s.detach(outsider)
	s.giveBack(c)
}

// A busy quota controller can write such a status. Here it is suspended, and the test writes it.
func quotaHoldsWhileItsStatusIsTooLow(s *scene) {
	in := s.tenant("ml")
	s.limit("ml", 2)
	c := s.pod("target", in)
	attached := s.attach(c, count(2))
	s.hang("kube-controller-manager")
	tooLow := map[string]any{"status": map[string]any{"used": map[string]string{gpuattachment.QuotaKey: "0"}}}
	s.must(s.API(http.MethodPatch, "/api/v1/namespaces/ml/resourcequotas/gpus/status", tooLow, nil))
	s.wantError(s.Ctl("attach", c.Target()), api.ErrDenied, "ResourceQuota gpus", "have or wait for 2")
	s.awaitOnly(c, attached...)
	s.detach(c)
}

func deletingAPodsObjectsGetsNoGPUBeyondTheQuota(s *scene) {
	in := s.tenant("ml")
	s.limit("ml", 1)
	lingering := func(pod *corev1.Pod) { // it keeps running for a day after it is deleted
		pod.Spec.TerminationGracePeriodSeconds = new(int64(86400))
		pod.Spec.Containers[0].Command = []string{"/probe", "cling", "/dev/null"}
	}
	second := s.pod("second", in)
	deletePod := func(c testnode.Container, cascade string) {
		s.makeGarbageCollectorWaitFor("ml")
		if out := s.asEditorOf("ml", "delete", "pod", c.Pod, "--wait=false", "--cascade="+cascade); out.Exit != 0 {
			s.Fatal(out)
		}
	}
	end := func(c testnode.Container) { s.Exec("kill", "-s", "KILL", strconv.Itoa(c.PID)) }
	for _, cascade := range []string{"foreground", "orphan"} {
		first := s.pod("first", in, lingering)
		s.attach(first)
		deletePod(first, cascade)
		s.Await("the Node owns the object", func() error {
			objects, err := s.objects("ml")
			if err == nil && (len(objects) != 1 || len(objects[0].OwnerReferences) != 1 || objects[0].OwnerReferences[0].Kind != "Node") {
				err = fmt.Errorf("got %+v", objects)
			}
			return err
		})
		s.wantError(s.Ctl("attach", second.Target()), api.ErrDenied, "ResourceQuota gpus")
		end(first)
		s.awaitObjects("ml")
	}

	// With the daemon stopped, another node is certain to win the race for the room.
	first := s.pod("first", in, lingering)
	s.Exec("kubectl", "patch", "quota", "gpus", "--namespace=ml", "-p", `{"spec":{"hard":{"`+gpuattachment.QuotaKey+`":"2"}}}`)
	s.attach(first)
	_, holder := s.attachHeld(first)
	theirs := s.awaitObjects("ml", "attached", "attached")[0]
	start := s.stop(testnode.Daemon)
	deletePod(first, "foreground")
	s.awaitObjects("ml")
	theirs.ResourceVersion, theirs.OwnerReferences, theirs.Labels, theirs.Spec.NodeName = "", nil, nil, "another-node"
	for _, theirs.Name = range []string{"one", "two"} {
		s.Await("another node takes the room", func() error { return s.API(http.MethodPost, gpuattachment.Path("ml"), theirs, nil) })
	}
	start()
	s.awaitEvent(first, "GPUOverQuota", "ResourceQuota gpus")
	s.awaitOnly(first)
	s.wantEnded(holder)
	s.Exec("kubectl", "delete", "gpuattachments", "--all", "--namespace=ml")
	end(first)
}

// makeGarbageCollectorWaitFor makes sure that deleting a pod affects its objects in a namespace. Otherwise that is a race,
// which the collector can lose in two ways: it has not seen the objects yet, or it finishes with the pod before it gets to them.
func (s *scene) makeGarbageCollectorWaitFor(namespace string) {
	objects, err := s.objects(namespace)
	s.must(err)
	for _, o := range objects {
		s.Exec("kubectl", "patch", "gpuattachment", o.Name, "--namespace", namespace, "--type=json",
			"-p", `[{"op":"add","path":"/metadata/ownerReferences/0/blockOwnerDeletion","value":true}]`)
	}
	// The collector reads all objects from one watch. Once it has deleted a later object, it has seen the earlier changes.
	marker := objects[0]
	marker.ObjectMeta = metav1.ObjectMeta{Name: "marker", OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: "none", UID: "none"}}}
	s.must(s.API(http.MethodPost, gpuattachment.Path("default"), marker, nil))
	s.Await("the garbage collector has deleted the marker", func() error {
		if err := s.API(http.MethodGet, gpuattachment.Path("default")+"/marker", nil, nil); !errors.Is(err, testnode.ErrNotFound) {
			return cmp.Or(err, errors.New("it still exists"))
		}
		return nil
	})
}

func objectsAreRepairedAndNeverDelayARevocation(s *scene) {
	in := s.tenant("ml")
	s.limit("ml", 2)
	c, short := s.pod("target", in), s.pod("short", in)
	attached := s.attach(c, count(2))
	objects := s.awaitObjects("ml", "attached", "attached")
	s.Exec("kubectl", "-n", "ml", "delete", "gpuattachment", objects[0].Name)
	s.Exec("kubectl", "-n", "ml", "patch", "gpuattachment", objects[1].Name, "--type=merge", "-p", `{"status":{"state":"lent"},"spec":{"podName":"other"}}`)
	s.Await("the objects are repaired", s.objectsMatchLedger)
	s.wantOnly(c, attached...)

	s.ctl("scale", c.Target(), count(1))
	s.attach(short)
	start := s.stop(testnode.Daemon)
	s.ForceDeletePod(short.Namespace, short.Pod)
	s.awaitObjects("ml", "attached") // the garbage collector needs no daemon
	start()
	s.awaitOnly(c, s.awaitGPUCount(c, 1)...) // the force-deleted pod has its GPU until its container has stopped

	s.WriteFile("/tmp/webhook.yaml", `{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {name: broken}, webhooks: [{
  name: broken.example.com, clientConfig: {url: "https://127.0.0.1:1"}, sideEffects: None, admissionReviewVersions: [v1],
  rules: [{apiGroups: [gpuhotplug.io], apiVersions: ["*"], operations: ["*"], resources: [gpuattachments]}]}]}`)
	s.Await("the objects are up to date", s.objectsMatchLedger)
	s.Exec("kubectl", "create", "-f", "/tmp/webhook.yaml")
	defer s.Exec("kubectl", "delete", "-f", "/tmp/webhook.yaml")
	s.Await("the webhook is in force", func() error {
		if s.Try("kubectl", "-n", "ml", "delete", "gpuattachments", "--all", "--dry-run=server").Exit == 0 {
			return errors.New("a delete passes")
		}
		return nil
	})
	s.wantError(s.Ctl("attach", c.Target()), api.ErrUnavailable, "GPUAttachment", "broken.example.com")
	s.detach(c)
	s.wantOnly(c)
}

func quotaIsExactAcrossNodes(s *scene) {
	in := s.tenant("ml")
	other := &scene{T: s.T, Node: s.Join(s.T), stage: s.stage}
	other.Install()
	other.Setup()
	other.Exec("systemctl", "enable", "--now", testnode.Daemon)
	other.AwaitReady()
	s.limit("ml", 4)
	nodes := []*scene{s, other}
	var pods []testnode.Container
	for i := range 4 {
		pods = append(pods, nodes[i%2].pod("racer", in))
	}
	for _, size := range []int{1, 2, 2, 3} {
		var answers []func() testnode.Answer
		for i := range 8 {
			answers = append(answers, nodes[i%2].background("attach", pods[i%4].Target(), count(size)))
		}
		passed := 0
		for _, wait := range answers {
			if answer := wait(); answer.Exit == 0 {
				passed++
			} else if answer.Error == nil || !slices.Contains([]api.Kind{api.ErrDenied, api.ErrInsufficient}, answer.Error.Kind) {
				s.Errorf("got %v", answer)
			}
		}
		if passed != 4/size {
			s.Errorf("%d requests for %d GPUs each have passed a quota of 4", passed, size)
		}
		for i, c := range pods {
			nodes[i%2].detach(c)
		}
	}

	other.attach(pods[1])
	theirs := s.awaitObjects("ml", "attached")[0]
	asThisNode, path := s.As(testnode.Credential), gpuattachment.Path("ml")
	s.wantRefusal(asThisNode(http.MethodDelete, path+"/"+theirs.Name, nil, nil), "only its own GPUAttachments")
	s.wantRefusal(asThisNode(http.MethodPut, path+"/"+theirs.Name, theirs, nil), "only its own GPUAttachments")
	theirs.Name, theirs.ResourceVersion = "copy", ""
	s.wantRefusal(asThisNode(http.MethodPost, path, theirs, nil), "only its own GPUAttachments")
	theirs.Spec.NodeName = s.Node.Name
	s.wantRefusal(asThisNode(http.MethodPost, path, theirs, nil), "is labelled with it")

	other.Exec("gpuhotplugctl", "setup", "--uninstall", "--kubeconfig", testnode.AdminKubeconfig)
	s.awaitObjects("ml")
	other.stage = &stage{}
	for _, pod := range other.created {
		s.ForceDeletePod(pod.Namespace, pod.Name)
	}
}

func daemonWorksWithoutTheCRD(s *scene) {
	in := s.tenant("ml")
	s.limit("ml", 1)
	c := s.pod("target", in)
	s.Exec("kubectl", "delete", "crd", gpuattachment.CRD)
	attached := s.attach(c, count(2))
	s.Await("the daemon's watch has noticed", func() error { return s.doctor().has("quota", api.CheckWarn, "lacks the CRD") })

	s.permitSelfService()
	s.Await("doctor has the daemon find the CRD", func() error {
		if out := s.Try("gpuhotplugctl", "doctor").Stdout; !strings.Contains(out, "no GPUAttachment could be created yet for 1 attached GPU") {
			return errors.New(out)
		}
		return nil
	})
	s.wantError(s.Ctl("attach", c.Target()), api.ErrDenied, "ResourceQuota gpus")
	s.wantOnly(c, attached...)
	s.Exec("kubectl", "delete", "quota", "gpus", "--namespace=ml")
	s.awaitObjects("ml", "attached", "attached")
	s.detach(c)
}
