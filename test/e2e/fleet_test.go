package e2e

import (
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

func TestFleet(t *testing.T) {
	plan{
		flavour:     testnode.Flavour{Cgroup: "v2", Driver: "cgroupfs"},
		beforeSetup: manifestsAndACopiedCredentialSuffice,
		shared: []scenario{
			setupAgainChangesNothing,
			credentialHasMinimalPermissions,
			policiesPassTheTypeCheck,
			policyRestrictsTheSlavePodSpec,
			policyRestrictsUpdates,
			policyRestrictsClaims,
			claimsStayInTheSlaveNamespace,
			nodeWithALongNameMayCreateClaims,
			slavePodUsesOnlyItsOwnClaim,
			policyAllowsWebhooksAndLaterReleases,
			priorityIsForSlavePodsOnly,
			nodeCannotTouchOtherNodesSlavePods,
			selfServiceIsGrantedOnRequestAndKept,
			setupFindsTheKubeconfigAsKubectlDoes,
			setupWorksThroughRancher,
			setupWorksThroughAProxy,
			setupLogsInWithAPlugin,
			setupRefreshesAnOIDCToken,
			fleetPageRunsAsWritten,
			identitiesOfDeletedNodesArePruned,
			revokedCredentialIsReplacedWithoutARestart,
		},
		alone: []scenario{
			clonedLedgerLeavesTheOriginalNodeAlone,
			uninstallEmptiesOneNode,
			uninstallLeavesNothingInTheCluster,
		},
	}.run(t)
}

func asAdmin(flags ...string) []string {
	return append([]string{"setup", "--kubeconfig", testnode.AdminKubeconfig}, flags...)
}

func manifestsAndACopiedCredentialSuffice(s *scene) {
	c := s.pod("target")
	s.Sh(`gpuhotplugctl setup --print >/tmp/shared.yaml; kubectl apply --filename /tmp/shared.yaml`)
	s.Exec("systemctl", "start", testnode.Daemon)
	s.ctl(asAdmin("--node", s.Node.Name, "--credential", "/tmp/shipped", "--server", advertisedServer)...)
	s.Exec("kubectl", "diff", "--filename", "/tmp/shared.yaml")
	s.wantUnready("api-server", "no credential")

	s.Exec("install", "-m", "600", "/tmp/shipped", testnode.Credential)
	s.wantText(s.Exec("cat", testnode.Credential), advertisedServer)
	s.AwaitReady()
	s.wantOnly(c, s.attach(c)...)
	s.detach(c)
}

func setupAgainChangesNothing(s *scene) {
	state := func() []string {
		// Leave out what Kubernetes itself updates: a policy's status, and the date on which a token was last used.
		return lines(s.Sh(`cksum "$1"; gpuhotplugctl setup --print --node "$2" | kubectl get --filename - --output json |
			jq -c '.items[] | select(.kind != "Secret") | [.kind, .metadata.name, .metadata.uid, .metadata.generation // .metadata.resourceVersion]'`,
			testnode.Credential, s.Node.Name))
	}
	before := state()
	if answer := s.ctl(asAdmin()...); len(answer.Warnings) > 0 {
		s.Errorf("want no warning, got %v", answer)
	}
	s.must(equal("the objects and the credential", state(), before))
}

// setupWorksWithoutPolicies runs on a cluster that is too old for admission policies.
func setupWorksWithoutPolicies(s *scene) {
	s.wantWarning(s.ctl(asAdmin()...), "no-policy")
	s.Sh(`gpuhotplugctl setup --print --no-policy --self-service | kubectl apply --dry-run=server --filename -`)
	s.wantError(s.Ctl(asAdmin("--uninstall", "--cluster")...), api.ErrBusy, s.Node.Name)
}

// neighbour is a second Node object. It has no kubelet, so its slave pod stays Pending.
type neighbour struct {
	name  string
	call  testnode.Caller
	slave *corev1.Pod
	leave func()
}

// neighbour creates a second node. Its slave pod is a copy of the slave pod named like, and so has the same target.
func (s *scene) neighbour(name, like string) *neighbour {
	s.Helper()
	file := "/tmp/" + name
	s.wantError(s.Ctl(asAdmin("--node", name, "--credential", file)...), api.ErrNotFound, "--before-join")
	s.ctl(asAdmin("--node", name, "--credential", file, "--before-join")...)
	node := corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
	s.must(s.API(http.MethodPost, "/api/v1/nodes", node, &node))
	n := &neighbour{name: name, call: s.As(file), slave: s.copyOfSlave(like)}
	n.leave = s.untilEnd(func() {
		s.must(s.API(http.MethodDelete, "/api/v1/nodes/"+name, nil, nil))
		s.awaitDeleted(slavePods + "/" + n.slave.Name) // the garbage collector deletes it
	})
	n.slave.Name = name + "-slave"
	n.slave.Labels[nodeKey], n.slave.Annotations[nodeKey] = name, name
	n.slave.OwnerReferences[0].Name, n.slave.OwnerReferences[0].UID = name, node.UID
	nodeTerms(n.slave).NodeSelectorTerms[0].MatchFields[0].Values[0] = name
	s.must(n.call(http.MethodPost, slavePods, n.slave, n.slave))
	return n
}

func (s *scene) awaitDeleted(path string) {
	s.Helper()
	s.Await(path+" is gone", func() error {
		if err := s.API(http.MethodGet, path, nil, nil); !errors.Is(err, testnode.ErrNotFound) {
			return errors.Join(errors.New("the object still exists"), err)
		}
		return nil
	})
}

func (s *scene) wantUntouched(n *neighbour) {
	s.Helper()
	pod, err := s.Pod(testnode.SlaveNamespace, n.slave.Name)
	if err != nil || pod.UID != n.slave.UID || pod.DeletionTimestamp != nil {
		s.Errorf("the slave pod of %s was replaced or deleted: %+v, %v", n.name, pod.ObjectMeta, err)
	}
}

// liftPolicy removes the admission policy's binding until the scenario ends, so that only the daemon's own checks
// protect the neighbour's slave pod.
func (s *scene) liftPolicy(n *neighbour) {
	s.Helper()
	s.must(s.API(http.MethodDelete, "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/gpuhotplug-slave-pods", nil, nil))
	s.Cleanup(s.Setup)
	own := s.As(testnode.Credential)
	s.Await("the node may delete the slave pod of "+n.name, func() error {
		return own(http.MethodDelete, slavePods+"/"+n.slave.Name+dryRun, nil, nil)
	})
}

func nodeCannotTouchOtherNodesSlavePods(s *scene) {
	c := s.pod("target")
	a := s.attach(c)[0]
	other, own := s.neighbour("gpu-b", a.SlavePod), s.As(testnode.Credential)
	for slave, call := range map[string]testnode.Caller{other.slave.Name: own, a.SlavePod: other.call} {
		path := slavePods + "/" + slave
		s.wantRefusal(call(http.MethodDelete, path, nil, nil), "only its own slave pods")
		s.wantRefusal(call(http.MethodPatch, path, json.RawMessage(`{"metadata":{"labels":{"a":"b"}}}`), nil), "only its own slave pods")
	}
	s.wantRefusal(other.call(http.MethodPost, slavePods+dryRun, s.copyOfSlave(a.SlavePod), nil), "only its own slave pods")

	// A daemon that has lost its ledger adopts or deletes every slave pod that it considers its own.
	s.liftPolicy(other)
	start := s.stop(testnode.Daemon)
	s.Exec("rm", ledger)
	start()
	s.AwaitReady()
	s.must(equal("detached", uuids(s.detach(c).Attachments), []string{a.GPU.UUID}))
	s.wantUntouched(other)
	other.leave()
}

// A disk image that is taken from a working node includes that node's ledger.
func clonedLedgerLeavesTheOriginalNodeAlone(s *scene) {
	c := s.pod("target")
	a := s.attach(c)[0]
	original := s.neighbour("gpu-c", a.SlavePod)
	s.liftPolicy(original)
	s.Exec("cp", ledger, "/tmp/cloned.json")
	s.detach(c)
	start := s.stop(testnode.Daemon)
	s.WriteFile(ledger, strings.NewReplacer(a.SlavePod, original.slave.Name, s.Exec("cat", "/proc/sys/kernel/random/boot_id"), "another").
		Replace(s.Exec("cat", "/tmp/cloned.json")))
	start()
	s.AwaitReady()
	s.Await("the attachment is forgotten", func() error {
		listed, err := s.list()
		return errors.Join(err, equal("attachments", uuids(listed), nil))
	})
	s.wantUntouched(original)
	original.leave()
}

func uninstallEmptiesOneNode(s *scene) {
	c := s.pod("target")
	got := s.attach(c, count(2))
	h := s.hold(c, "hold", device(got[0]))
	other := s.neighbour("gpu-d", got[0].SlavePod)
	unchanged := func() {
		s.Helper()
		s.wantAlive(h)
		s.wantAccess(c, got...)
		s.must(s.As(testnode.Credential)(http.MethodGet, slavePods, nil, nil))
	}

	s.wantError(s.Ctl(asAdmin("--uninstall")...), api.ErrBusy, "nothing is uninstalled", "force")
	s.wantError(s.Ctl(asAdmin("--uninstall", "--node", other.name, "--force")...), api.ErrBusy, "kubectl delete node "+other.name)
	start := s.stop(testnode.Daemon)
	s.wantError(s.Ctl(asAdmin("--uninstall", "--force")...), api.ErrUnavailable, "only its daemon")
	start()
	s.AwaitReady()
	unchanged()

	// First uninstall on the node, without an administrator's kubeconfig.
	answer := s.ctl("setup", "--uninstall", "--force")
	s.must(equal("detached", uuids(answer.Attachments), uuids(got)))
	s.wantWarning(answer, "not-revoked")
	s.wantEnded(h)
	s.wantAccess(c)
	s.wantUnready("api-server", "no credential")
	s.wantText(s.ctl(asAdmin("--uninstall")...).Stdout, "ServiceAccount gpuhotplug-system/node-"+s.Node.Name)
	s.wantText(s.ctl(asAdmin("--uninstall")...).Stdout, `"removed": []`)
	if left := slices.DeleteFunc(s.objectsOfSetup(), func(name string) bool { return !strings.HasSuffix(name, "node-"+s.Node.Name) }); len(left) > 0 {
		s.Errorf("uninstall left %q", left)
	}

	s.wantError(s.Ctl(asAdmin("--uninstall", "--cluster")...), api.ErrBusy, other.name)
	s.wantUntouched(other)
	s.must(other.call(http.MethodGet, slavePods, nil, nil))
	other.leave()
	s.Setup()
	s.AwaitReady()
}

func uninstallLeavesNothingInTheCluster(s *scene) {
	s.Sh(`gpuhotplugctl setup --print --self-service | kubectl apply --filename -`)
	s.Sh(`kubectl create --filename - <<END
---
{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: gpuhotplugd, namespace: gpuhotplug-system},
 spec: {selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b}}, spec: {nodeSelector: {a: b}, containers: [{name: a, image: a}]}}}}
END`)
	s.wantError(s.Ctl(asAdmin("--uninstall", "--cluster")...), api.ErrBusy, "helm uninstall gpuhotplug --namespace gpuhotplug-system")
	s.Exec("kubectl", "delete", "--namespace", "gpuhotplug-system", "daemonset", "gpuhotplugd")

	// Through Rancher, the admin's address is not the one in the credential.
	s.wantText(s.ctl("setup", "--uninstall", "--cluster", "--kubeconfig", s.rancher()).Stdout, "Namespace gpuhotplug-system", testnode.Credential)
	s.ctl(asAdmin("--uninstall", "--cluster")...)
	s.awaitDeleted("/api/v1/namespaces/gpuhotplug")
	s.awaitDeleted("/api/v1/namespaces/gpuhotplug-system")
	s.must(equal("what is left", s.objectsOfSetup(), nil))

	s.Setup()
	s.AwaitReady()
	s.awaitService(s.pod("target"), 1)
}

func (s *scene) objectsOfSetup() []string {
	s.Helper()
	return lines(s.Sh(`kubectl get --output name namespaces,crds,priorityclasses,clusterroles,clusterrolebindings,` +
		`validatingadmissionpolicies,validatingadmissionpolicybindings >/tmp/objects
		grep gpuhotplug /tmp/objects || true
		kubectl get --output name --namespace gpuhotplug-system serviceaccounts,secrets`))
}
