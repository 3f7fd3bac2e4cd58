package kubectlgpu

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podapi"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// explainCases returns pods in each situation, by the codes of the findings that they must get. A comment follows " #".
func explainCases() map[string]facts {
	with := func(annotations string, edits ...func(*facts)) facts {
		f := facts{pod: newPod(strings.Fields(annotations)...), hasObjects: true, hasEvents: true, node: newNode("gpu-1", 4)}
		for _, edit := range edits {
			edit(&f)
		}
		return f
	}
	events := func(reasons ...string) func(*facts) {
		return func(f *facts) {
			for _, entry := range reasons {
				reason, id, _ := strings.Cut(entry, "/")
				e := corev1.Event{Reason: reason}
				e.Annotations = target.RequestInfo{ID: id}.Annotations()
				f.events = append(f.events, e)
			}
		}
	}
	has := func(state api.AttachmentState) func(*facts) {
		return func(f *facts) {
			f.attachments = append(f.attachments, attachment{Attachment: api.Attachment{Container: "main", State: state}})
		}
	}
	quota := func(used corev1.ResourceList) func(*facts) {
		return func(f *facts) {
			f.quotas = []corev1.ResourceQuota{{Spec: corev1.ResourceQuotaSpec{Hard: resources(gpuattachment.QuotaKey, 2)}, Status: corev1.ResourceQuotaStatus{Used: used}}}
		}
	}
	limit := func(name string) func(*facts) {
		return func(f *facts) { f.pod.Spec.Containers[0].Resources.Limits = resources(name, 1) }
	}
	dra := func(devices ...device) func(*facts) {
		return func(f *facts) { f.node, f.devices, f.hasSlices = newNode("gpu-1", 0), devices, true }
	}
	claim := func(request string, c *resourcev1.ResourceClaim) func(*facts) {
		return func(f *facts) {
			f.pod.Spec.Containers[0].Resources.Claims = []corev1.ResourceClaim{{Name: "own", Request: request}}
			f.claims = map[string]*resourcev1.ResourceClaim{"own": c}
		}
	}
	one, two := resources(gpuattachment.QuotaKey, 1), resources(gpuattachment.QuotaKey, 2)
	return map[string]facts{
		"not-asked":                                with(""),
		"not-asked # room in the quota":            with("", quota(one)),
		"not-asked # a withdrawn wait":             with("", events("GPURequestWaiting")),
		"ended":                                    with("gpus=1", func(f *facts) { f.pod.Status.Phase = corev1.PodSucceeded }),
		"not-scheduled":                            with("gpus=1", func(f *facts) { f.pod.Spec.NodeName, f.node = "", nil }),
		"not-running":                              with("gpus=1", func(f *facts) { f.pod.Status.ContainerStatuses = nil }),
		"mistyped not-asked":                       with("gpu=1"),
		"refused # a bad value":                    with("gpus=two"),
		"refused # by the node":                    with("gpus=3", events("GPURequestRefused", "GPUStatus")),
		"failed # and withdrawn":                   with("", events("GPURequestFailed/1")),
		"failed":                                   with("gpus=1 request-id=1", events("GPURequestFailed/1")),
		"no-answer # an old failure":               with("gpus=1 request-id=2", events("GPURequestFailed/1")),
		"unknown":                                  with("gpus=1", func(f *facts) { f.hasEvents = false }),
		"waiting":                                  with("gpus=2", has(gpuattachment.StateWaiting), has(gpuattachment.StateWaiting), quota(two), events("GPURequestWaiting")),
		"waiting quota":                            with("gpus=2", quota(one), events("GPURequestWaiting")),
		"quota not-asked # uncounted":              with("", quota(nil)),
		"waiting cordoned":                         with("gpus=1", has(gpuattachment.StateWaiting), func(f *facts) { f.node.Spec.Unschedulable = true }),
		"no-gpu-node not-asked":                    with("", dra()),
		"node-not-ready not-asked":                 with("", func(f *facts) { f.node.Status.Conditions = nil }),
		"no-healthy-gpu not-asked":                 with("", func(f *facts) { f.node.Status.Allocatable, f.hasSlices = nil, true }),
		"not-asked # with DRA":                     with("", dra(device{tainted: true}, device{})),
		"not-asked # unreadable slices":            with("", dra(), func(f *facts) { f.hasSlices = false }),
		"no-healthy-gpu not-asked # all tainted":   with("", dra(device{tainted: true})),
		"no-healthy-gpu not-asked # no DRA driver": with("", dra(), func(f *facts) { f.node.Labels = map[string]string{presentLabel: "true"} }),
		"waiting no-healthy-gpu # no DRA driver":   with("gpus=1", dra(), has(gpuattachment.StateWaiting)),
		"in-spec # a claim":                        with("", claim("", newClaim("ml", "c", "gpu-1", "gpu-0"))),
		"in-spec # one request of a claim":         with("", claim("gpu", newClaim("ml", "c", "gpu-1", "gpu-0"))),
		"not-asked # another request of a claim":   with("", claim("nic", newClaim("ml", "c", "gpu-1", "gpu-0"))),
		"not-asked # a claim without GPUs":         with("", claim("", newClaim("ml", "c", "gpu-1"))),
		"claim # unallocated":                      with("", claim("", &resourcev1.ResourceClaim{})),
		"quota claim # unreadable":                 with("", claim("", nil), quota(two)),
		"lease-ended":                              with("gpus=1", events("GPUAttached", "GPULeaseEnded", "GPUDetached")),
		"reclaimed":                                with("gpus=1", events("GPUAttached", "GPUReclaimed", "GPUDetached")),
		"detached":                                 with("gpus=1", events("GPULeaseEnded", "GPUDetached", "GPUAttached", "GPUDetached")),
		"revoking lease-ended":                     with("gpus=1", has(api.StateRevoking), events("GPULeaseEnded")),
		"attached":                                 with("gpus=1", has(api.StateAttached), quota(two), events("GPUAttached", "GPURequestFailed")),
		"attached # without the CRD":               with("gpus=1", events("GPUAttached"), func(f *facts) { f.hasObjects = false }),
		"attaching":                                with("gpus=1", has(api.StateReserving)),
		"reservation-lost":                         with("gpus=1", has(api.StateWaitingForGPU)),
		"on-demand":                                with("", limit(podapi.Resource)),
		"in-spec":                                  with("", limit(wholeGPU)),
	}
}

func TestExplainFindsTheCause(t *testing.T) {
	for name, f := range explainCases() {
		var codes []string
		for _, finding := range f.diagnose() {
			codes = append(codes, finding.Code)
		}
		if want, _, _ := strings.Cut(name, " #"); strings.Join(codes, " ") != want {
			t.Errorf("%s: got %+v", name, f.diagnose())
		}
	}
}

func TestExplainUsesWhatItMayReadAndOrdersEventsOfOneSecond(t *testing.T) {
	w := newWorld(t, "gpus=1")
	w.forbidden = []string{"GET nodes", "GET resourcequotas"}
	w.lists[gpuattachment.Resource] = nil
	for version, reason := range map[int]string{9: "GPUAttached", 10: "GPULeaseEnded"} {
		e := corev1.Event{Reason: reason, Message: "over\x1b[2J"}
		e.ResourceVersion = fmt.Sprint(version)
		w.lists["events"] = append(w.lists["events"], e)
	}
	w.want(0, "explain notebook", `lease has ended: over\x1b[2J`, "What to do: run `kubectl gpu attach -n ml notebook`", "may not get nodes", "may not list resourcequotas")
	w.want(0, "explain notebook -o json", `"code": "lease-ended"`)
	w.wantAnnotations("gpus=1")
}
