package e2e

import (
	"encoding/json"
	"errors"
	"net/http"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// The scenarios in this file need an API server that serves DRA, but no DRA driver.

func claimsIn(namespace string) string {
	return "/apis/resource.k8s.io/v1/namespaces/" + namespace + "/resourceclaims"
}

// claimFor returns the ResourceClaim that a node's daemon would create for a slave pod.
func claimFor(slave, node string) *resourcev1.ResourceClaim {
	return &resourcev1.ResourceClaim{
		ObjectMeta: metav1.ObjectMeta{
			Name: kube.ClaimName(slave, node), Labels: map[string]string{nodeKey: kube.LabelValue(node)}, Annotations: map[string]string{nodeKey: node},
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: slave, UID: "uid", Controller: new(true)}},
		},
		Spec: resourcev1.ResourceClaimSpec{Devices: resourcev1.DeviceClaim{Requests: []resourcev1.DeviceRequest{{
			Name: kube.SlaveClaim,
			Exactly: &resourcev1.ExactDeviceRequest{
				DeviceClassName: kube.DRADriver, AllocationMode: resourcev1.DeviceAllocationModeExactCount, Count: 2,
				Selectors: []resourcev1.DeviceSelector{{CEL: &resourcev1.CELDeviceSelector{Expression: "device.driver == 'gpu.nvidia.com'"}}},
			},
		}}}},
	}
}

func (s *scene) awaitRefusal(phrase string, send func() error) {
	s.Helper()
	s.Await("a refusal with "+phrase, func() error {
		if err := send(); err == nil || !strings.Contains(err.Error(), phrase) {
			return errors.Join(errors.New("no such refusal yet"), err)
		}
		return nil
	})
}

func policyRestrictsClaims(s *scene) {
	type claim = resourcev1.ResourceClaim
	call, path, node := s.As(testnode.Credential), claimsIn(testnode.SlaveNamespace)+dryRun, s.Node.Name
	// Without this label, the API server refuses admin access before the policy sees it.
	s.Exec("kubectl", "label", "namespace", testnode.SlaveNamespace, resourcev1.DRAAdminNamespaceLabelKey+"=true")
	s.Cleanup(func() {
		s.Exec("kubectl", "label", "namespace", testnode.SlaveNamespace, resourcev1.DRAAdminNamespaceLabelKey+"-")
	})

	s.must(call(http.MethodPost, path, claimFor("slave", node), nil))
	for _, test := range []struct {
		phrase string
		edit   func(*claim, *resourcev1.DeviceRequest)
	}{
		{"only its own", func(c *claim, _ *resourcev1.DeviceRequest) { *c = *claimFor("slave", "other") }},
		{"only its own", func(c *claim, _ *resourcev1.DeviceRequest) { c.Labels, c.Annotations = nil, nil }},
		{"is labelled", func(c *claim, _ *resourcev1.DeviceRequest) { c.Labels[nodeKey], c.Name = "other", "slave.other" }},
		{"is owned", func(c *claim, _ *resourcev1.DeviceRequest) { c.OwnerReferences = nil }},
		{"is owned", func(c *claim, _ *resourcev1.DeviceRequest) { c.OwnerReferences[0].Kind = "Node" }},
		{"is owned", func(c *claim, _ *resourcev1.DeviceRequest) { c.OwnerReferences[0].APIVersion = "example.com/v1" }},
		{"is owned", func(c *claim, _ *resourcev1.DeviceRequest) {
			c.OwnerReferences = append(c.OwnerReferences, metav1.OwnerReference{APIVersion: "v1", Kind: "Pod", Name: "slave", UID: "second"})
		}},
		{"is named", func(c *claim, _ *resourcev1.DeviceRequest) { c.Name = "slave.other" }},
		{"is named", func(c *claim, _ *resourcev1.DeviceRequest) { c.OwnerReferences[0].Name = "other" }},
		// This name belongs to the pod "slave" on the node "other.NODE".
		{"is named", func(c *claim, _ *resourcev1.DeviceRequest) { *c = *claimFor("slave.other", node) }},
		{"no finalizers", func(c *claim, _ *resourcev1.DeviceRequest) { c.Finalizers = []string{"example.com/keep"} }},
		{"one request", func(c *claim, _ *resourcev1.DeviceRequest) { c.Spec.Devices.Requests = nil }},
		{"one request", func(c *claim, r *resourcev1.DeviceRequest) {
			c.Spec.Devices.Requests = append(c.Spec.Devices.Requests, resourcev1.DeviceRequest{Name: "second", Exactly: r.Exactly})
		}},
		{"one request", func(_ *claim, r *resourcev1.DeviceRequest) {
			r.Exactly.AllocationMode, r.Exactly.Count = resourcev1.DeviceAllocationModeAll, 0
		}},
		{"one request", func(_ *claim, r *resourcev1.DeviceRequest) {
			r.Exactly, r.FirstAvailable = nil, []resourcev1.DeviceSubRequest{{Name: "first", DeviceClassName: kube.DRADriver}}
		}},
		{"only the devices of", func(_ *claim, r *resourcev1.DeviceRequest) { r.Exactly.Selectors = nil }},
		{"only the devices of", func(_ *claim, r *resourcev1.DeviceRequest) { r.Exactly.Selectors[0].CEL.Expression += " || true" }},
		{"no adminAccess", func(_ *claim, r *resourcev1.DeviceRequest) { r.Exactly.AdminAccess = new(true) }},
		{"no config", func(c *claim, _ *resourcev1.DeviceRequest) {
			opaque := &resourcev1.OpaqueDeviceConfiguration{Driver: kube.DRADriver, Parameters: runtime.RawExtension{Raw: []byte(`{"kind":"GpuConfig"}`)}}
			c.Spec.Devices.Config = []resourcev1.DeviceClaimConfiguration{{DeviceConfiguration: resourcev1.DeviceConfiguration{Opaque: opaque}}}
		}},
	} {
		bad := claimFor("slave", node)
		test.edit(bad, &bad.Spec.Devices.Requests[0])
		s.wantRefusal(call(http.MethodPost, path, bad, nil), test.phrase)
		s.must(s.API(http.MethodPost, path, bad, nil))
	}

	// An API server without the feature gate DRADeviceTaints drops tolerations before the policy sees them.
	tolerant, stored := claimFor("slave", node), claim{}
	tolerant.Spec.Devices.Requests[0].Exactly.Tolerations = []resourcev1.DeviceToleration{{Operator: resourcev1.DeviceTolerationOpExists}}
	if err := call(http.MethodPost, path, tolerant, &stored); err != nil || len(stored.Spec.Devices.Requests[0].Exactly.Tolerations) > 0 {
		s.wantRefusal(err, "no tolerations")
	}
}

func claimsStayInTheSlaveNamespace(s *scene) {
	call := s.As(testnode.Credential)
	send := func() error {
		return call(http.MethodPost, claimsIn("default")+dryRun, claimFor("slave", s.Node.Name), nil)
	}
	s.wantRefusal(send(), "cannot create resource")
	existing := claimsIn(testnode.SlaveNamespace) + "/any" + dryRun
	s.wantRefusal(call(http.MethodDelete, existing, nil, nil), "cannot delete resource")
	s.wantRefusal(call(http.MethodPatch, existing, json.RawMessage(`{}`), nil), "cannot patch resource")
	s.wantRefusal(call(http.MethodGet, claimsIn("default"), nil, nil), "cannot list resource")

	// The policy holds even if an admin grants too much.
	s.Exec("kubectl", "create", "rolebinding", "too-much", "--clusterrole=cluster-admin", "--group=system:serviceaccounts:"+kube.SystemNamespace)
	s.Cleanup(func() { s.Exec("kubectl", "delete", "rolebinding", "too-much") })
	s.awaitRefusal("only in namespace gpuhotplug", send)
}

// The label of this node is cut right after a dot, which the name of a claim cannot have before a dash.
func nodeWithALongNameMayCreateClaims(s *scene) {
	const file = "/tmp/long-name"
	node := strings.Repeat("a", 45) + "." + strings.Repeat("b", 30)
	s.ctl(asAdmin("--node", node, "--credential", file, "--before-join")...)
	s.Cleanup(func() { s.ctl(asAdmin("--uninstall", "--node", node, "--credential", file)...) })
	s.must(s.As(file)(http.MethodPost, claimsIn(testnode.SlaveNamespace)+dryRun, claimFor("slave", node), nil))
}

func slavePodUsesOnlyItsOwnClaim(s *scene) {
	call, node := s.As(testnode.Credential), s.Node.Name
	var admitted corev1.Pod
	send := func(name string, claims ...corev1.PodResourceClaim) error {
		admitted = corev1.Pod{}
		return call(http.MethodPost, slavePods+dryRun, s.copyOfSlave(s.stage.resident.attachment.SlavePod, func(pod *corev1.Pod) {
			pod.Name, pod.Spec.ResourceClaims, pod.Spec.Containers[0].Resources.Claims = name, claims, nil
		}), &admitted)
	}
	claimOf := func(slave, node string) corev1.PodResourceClaim {
		return corev1.PodResourceClaim{Name: kube.SlaveClaim, ResourceClaimName: new(kube.ClaimName(slave, node))}
	}
	own, template := claimOf("copy", node), corev1.PodResourceClaim{Name: "nic", ResourceClaimTemplateName: new("template")}
	const phrase = "only its own ResourceClaim"

	s.must(send("copy"))
	s.must(send("copy", own))
	s.wantRefusal(send("copy", claimOf("copy", "other")), phrase)
	s.wantRefusal(send("copy", claimOf("other", node)), phrase)
	s.wantRefusal(send("copy.other", claimOf("copy.other", node)), phrase)
	s.wantRefusal(send("copy", corev1.PodResourceClaim{Name: kube.SlaveClaim, ResourceClaimTemplateName: own.ResourceClaimName}), phrase)
	s.wantRefusal(send("copy", own, template), phrase)

	awaitClaims := func(want int) {
		s.Await("the change of webhooks is in force", func() error {
			if err := send("copy"); err != nil || len(admitted.Spec.ResourceClaims) != want {
				return errors.Join(errors.New("not yet"), err)
			}
			return nil
		})
	}
	remove := s.mutateSlavePods(map[string]any{"op": "add", "path": "/spec/resourceClaims", "value": []corev1.PodResourceClaim{template}})
	awaitClaims(1)
	// The webhook replaces the list, but the node itself has sent an entry of that name.
	s.wantRefusal(send("copy", template), phrase)
	remove()
	awaitClaims(0)
}
