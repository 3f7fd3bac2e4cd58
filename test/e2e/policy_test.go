package e2e

import (
	"encoding/json"
	"encoding/pem"
	"errors"
	"net/http"
	"net/http/httptest"

	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// Setup returns only when the admission policies are enforced, so the scenarios in this file need not wait for them.

const (
	slavePods = "/api/v1/namespaces/" + testnode.SlaveNamespace + "/pods"
	dryRun    = "?dryRun=All"
	nodeKey   = "gpuhotplug.io/node"
)

// copyOfSlave returns a copy of a slave pod, in the form in which the daemon would create it.
func (s *scene) copyOfSlave(name string, edits ...func(*corev1.Pod)) *corev1.Pod {
	s.Helper()
	stored, err := s.Pod(testnode.SlaveNamespace, name)
	s.must(err)
	pod := &corev1.Pod{Spec: stored.Spec, ObjectMeta: metav1.ObjectMeta{
		Name: "copy", Labels: stored.Labels, Annotations: stored.Annotations, OwnerReferences: stored.OwnerReferences,
	}}
	pod.Spec.NodeName, pod.Spec.Priority, pod.Spec.PreemptionPolicy = "", nil, nil
	for _, edit := range edits {
		edit(pod)
	}
	return pod
}

func nodeTerms(pod *corev1.Pod) *corev1.NodeSelector {
	return pod.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution
}

func privilegedSlave(pod *corev1.Pod) {
	pod.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{Privileged: new(true)}
}

func hostPathSlave(pod *corev1.Pod) {
	pod.Spec.Volumes = []corev1.Volume{{Name: "host", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/tmp"}}}}
}

func sidecarOf(pod *corev1.Pod, name string) corev1.Container {
	return corev1.Container{Name: name, Image: testnode.BareImage, SecurityContext: pod.Spec.Containers[0].SecurityContext}
}

func policiesPassTheTypeCheck(s *scene) {
	for _, name := range []string{"gpuhotplug-slave-pods", "gpuhotplug-priority", "gpuhotplug-descheduler", "gpuhotplug-attachments", "gpuhotplug-claims"} {
		var policy registrationv1.ValidatingAdmissionPolicy
		s.Await(name+" has been checked", func() error {
			err := s.API(http.MethodGet, "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/"+name, nil, &policy)
			if err == nil && policy.Status.ObservedGeneration != policy.Generation {
				err = errors.New("not yet")
			}
			return err
		})
		if checked := policy.Status.TypeChecking; checked == nil || len(checked.ExpressionWarnings) > 0 {
			s.Errorf("%s: got %+v", name, checked)
		}
	}
}

// Pod Security is disabled during the test, so that each refusal comes from the admission policy. Setup enables it
// again.
func policyRestrictsTheSlavePodSpec(s *scene) {
	call, slave := s.As(testnode.Credential), s.stage.resident.attachment.SlavePod
	send := func(edits ...func(*corev1.Pod)) error {
		return call(http.MethodPost, slavePods+dryRun, s.copyOfSlave(slave, edits...), nil)
	}
	sendHostPath := func() error { return send(hostPathSlave) }
	s.Exec("kubectl", "label", "--overwrite", "namespace", testnode.SlaveNamespace, "pod-security.kubernetes.io/enforce=privileged")
	s.awaitRefusal("has no volumes", sendHostPath)

	s.must(send())
	exec := &corev1.ExecAction{Command: []string{"/probe"}}
	secret := corev1.LocalObjectReference{Name: "secret"}
	for _, test := range []struct {
		phrase string
		edit   func(*corev1.Pod, *corev1.Container)
	}{
		{"only its own", func(p *corev1.Pod, _ *corev1.Container) { p.Labels, p.Annotations = nil, nil }},
		{"is labelled", func(p *corev1.Pod, _ *corev1.Container) { p.Labels[nodeKey] = "other" }},
		{"is owned", func(p *corev1.Pod, _ *corev1.Container) { p.OwnerReferences = nil }},
		{"is owned", func(p *corev1.Pod, _ *corev1.Container) { p.OwnerReferences[0].Name = "other" }},
		{"its own node", func(p *corev1.Pod, _ *corev1.Container) { p.Spec.NodeName = "other" }},
		{"its own node", func(p *corev1.Pod, _ *corev1.Container) { p.Spec.Affinity = nil }},
		{"its own node", func(p *corev1.Pod, _ *corev1.Container) {
			nodeTerms(p).NodeSelectorTerms[0].MatchFields[0].Operator = corev1.NodeSelectorOpNotIn
		}},
		{"its own node", func(p *corev1.Pod, _ *corev1.Container) {
			nodeTerms(p).NodeSelectorTerms = append(nodeTerms(p).NodeSelectorTerms, corev1.NodeSelectorTerm{
				MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpExists}},
			})
		}},
		{"the system's PriorityClasses", func(p *corev1.Pod, _ *corev1.Container) { p.Spec.PriorityClassName = "system-node-critical" }},
		{"no service account token", func(p *corev1.Pod, _ *corev1.Container) { p.Spec.AutomountServiceAccountToken = new(true) }},
		{"one container", func(_ *corev1.Pod, c *corev1.Container) { c.Name = "other" }},
		{"one container", func(p *corev1.Pod, _ *corev1.Container) {
			p.Spec.Containers = append(p.Spec.Containers, sidecarOf(p, "second"))
		}},
		{"no initContainers", func(p *corev1.Pod, _ *corev1.Container) {
			p.Spec.InitContainers = []corev1.Container{sidecarOf(p, "init")}
		}},
		{"no imagePullSecrets", func(p *corev1.Pod, _ *corev1.Container) {
			p.Spec.ImagePullSecrets = []corev1.LocalObjectReference{secret}
		}},
		{"no affinity.podAntiAffinity", func(p *corev1.Pod, _ *corev1.Container) {
			p.Spec.Affinity.PodAntiAffinity = &corev1.PodAntiAffinity{RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{
				{TopologyKey: corev1.LabelTopologyZone, LabelSelector: &metav1.LabelSelector{}},
			}}
		}},
		{"no hostNetwork", func(p *corev1.Pod, _ *corev1.Container) { p.Spec.HostNetwork = true }},
		{"no hostPID", func(p *corev1.Pod, _ *corev1.Container) { p.Spec.HostPID = true }},
		{"cannot gain privileges", func(p *corev1.Pod, _ *corev1.Container) { privilegedSlave(p) }},
		{"no securityContext.capabilities.add", func(_ *corev1.Pod, c *corev1.Container) {
			c.SecurityContext.Capabilities.Add = []corev1.Capability{"MKNOD"}
		}},
		{"no command", func(_ *corev1.Pod, c *corev1.Container) { c.Command = exec.Command }},
		{"no livenessProbe", func(_ *corev1.Pod, c *corev1.Container) {
			c.LivenessProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{Exec: exec}}
		}},
		{"no lifecycle.preStop.exec", func(_ *corev1.Pod, c *corev1.Container) { c.Lifecycle.PreStop = &corev1.LifecycleHandler{Exec: exec} }},
		{"reads no Secret", func(_ *corev1.Pod, c *corev1.Container) {
			c.Env = []corev1.EnvVar{{Name: "A", ValueFrom: &corev1.EnvVarSource{SecretKeyRef: &corev1.SecretKeySelector{LocalObjectReference: secret, Key: "a"}}}}
		}},
		// The policy must not trust managedFields that the client supplies.
		{"no command", func(p *corev1.Pod, c *corev1.Container) {
			c.Command = exec.Command
			s.must(json.Unmarshal([]byte(`[{"manager":"m","operation":"Update","apiVersion":"v1","fieldsType":"FieldsV1","fieldsV1":{"f:spec":{"f:affinity":{}}}}]`), &p.ManagedFields))
		}},
		{"no command", func(p *corev1.Pod, c *corev1.Container) {
			c.Command, p.ManagedFields = exec.Command, []metav1.ManagedFieldsEntry{{}}
		}},
	} {
		s.wantRefusal(send(func(pod *corev1.Pod) { test.edit(pod, &pod.Spec.Containers[0]) }), test.phrase)
	}

	s.Setup()
	s.awaitRefusal("violates PodSecurity", sendHostPath)
}

func policyRestrictsUpdates(s *scene) {
	call, path := s.As(testnode.Credential), slavePods+"/"+s.stage.resident.attachment.SlavePod+dryRun
	target := `{"gpuhotplug.io/target-pod":"next"}`
	s.must(call(http.MethodPatch, path, json.RawMessage(`{"metadata":{"labels":`+target+`,"annotations":`+target+`}}`), nil))
	for patch, phrase := range map[string]string{
		`{"spec":{"containers":[{"name":"reservation","image":"other"}]}}`: "spec cannot be changed",
		`{"metadata":{"labels":{"gpuhotplug.io/node":"other"}}}`:           "node and owner cannot be changed",
		`{"metadata":{"annotations":{"gpuhotplug.io/node":"other"}}}`:      "node and owner cannot be changed",
		`{"metadata":{"ownerReferences":null}}`:                            "node and owner cannot be changed",
	} {
		s.wantRefusal(call(http.MethodPatch, path, json.RawMessage(patch), nil), phrase)
		s.must(s.API(http.MethodPatch, path, json.RawMessage(patch), nil))
	}
}

func policyAllowsWebhooksAndLaterReleases(s *scene) {
	c, call := s.pod("target"), s.As(testnode.Credential)
	later := s.copyOfSlave(s.stage.resident.attachment.SlavePod, func(pod *corev1.Pod) {
		pod.Labels["gpuhotplug.io/new"], pod.Annotations["gpuhotplug.io/new"] = "a", "b"
		pod.Spec.RestartPolicy, pod.Spec.Containers[0].Env = corev1.RestartPolicyNever, []corev1.EnvVar{{Name: "A", Value: "b"}}
	})
	s.must(call(http.MethodPost, slavePods+dryRun, later, nil))

	// These are the changes that service meshes, registry mirrors, and injectors of certificates and agents make.
	add := func(path string, value any) map[string]any {
		return map[string]any{"op": "add", "path": path, "value": value}
	}
	remove := s.mutateSlavePods(
		add("/metadata/labels/injected", "true"),
		add("/spec/containers/0/image", testnode.BareImage),
		add("/spec/containers/0/command", []string{"/pause"}),
		add("/spec/containers/0/env", []corev1.EnvVar{{Name: "HTTPS_PROXY", Value: "proxy"}}),
		add("/spec/containers/0/volumeMounts", []corev1.VolumeMount{{Name: "certs", MountPath: "/certs"}}),
		add("/spec/volumes", []corev1.Volume{{Name: "certs"}}),
		add("/spec/containers/-", sidecarOf(later, "mesh")),
		add("/spec/initContainers", []corev1.Container{sidecarOf(later, "agent")}),
		add("/spec/imagePullSecrets", []corev1.LocalObjectReference{{Name: "mirror"}}),
		add("/spec/nodeSelector", map[string]string{corev1.LabelOSStable: "linux"}),
	)
	mutated := func(want bool) func() error {
		return func() error {
			var pod corev1.Pod
			if err := s.API(http.MethodPost, slavePods+dryRun, later, &pod); err != nil || (pod.Labels["injected"] != "") != want {
				return errors.Join(errors.New("not yet"), err)
			}
			return nil
		}
	}
	s.Await("the webhook is called", mutated(true))
	a := s.attach(c)[0]
	s.wantOnly(c, a)
	if pod, err := s.Pod(testnode.SlaveNamespace, a.SlavePod); err != nil || len(pod.Spec.Containers) != 2 {
		s.Errorf("got %+v, %v, want the webhook's sidecar", pod.Spec, err)
	}
	s.detach(c)
	remove()
	s.Await("the webhook is no longer called", mutated(false))
}

// mutateSlavePods registers a webhook that applies a JSON patch to each new slave pod.
func (s *scene) mutateSlavePods(operations ...map[string]any) (remove func()) {
	patch, err := json.Marshal(operations)
	s.must(err)
	server := &httptest.Server{Listener: s.Listen(), Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			s.Error(err)
			return
		}
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true, Patch: patch, PatchType: new(admissionv1.PatchTypeJSONPatch)}
		w.Header().Set("Content-Type", "application/json")
		// If this write fails, the API server reports the missing response.
		_ = json.NewEncoder(w).Encode(review)
	})}}
	server.StartTLS()
	s.Cleanup(server.Close)
	const path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
	s.must(s.API(http.MethodPost, path, map[string]any{
		"metadata": map[string]string{"name": "injector"},
		"webhooks": []map[string]any{{
			"name": "injector.example.com", "sideEffects": "None", "admissionReviewVersions": []string{"v1"},
			"clientConfig":      map[string]any{"url": server.URL, "caBundle": pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})},
			"namespaceSelector": metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: testnode.SlaveNamespace}},
			"rules":             json.RawMessage(`[{"operations":["CREATE"],"apiGroups":[""],"apiVersions":["v1"],"resources":["pods"]}]`),
		}},
	}, nil))
	return s.untilEnd(func() { s.must(s.API(http.MethodDelete, path+"/injector", nil, nil)) })
}

func priorityIsForSlavePodsOnly(s *scene) {
	const path = "/api/v1/namespaces/default/pods" + dryRun
	pod := testnode.NewPod("tenant", func(pod *corev1.Pod) { pod.Spec.PriorityClassName = "gpuhotplug" })
	s.wantRefusal(s.API(http.MethodPost, path, pod, nil), "PriorityClass gpuhotplug is for the pods that reserve")
	pod.Spec.PriorityClassName = "system-cluster-critical"
	s.must(s.API(http.MethodPost, path, pod, nil))
}
