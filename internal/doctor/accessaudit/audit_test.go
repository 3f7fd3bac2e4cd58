package accessaudit

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestOnlyAccessToAllocatedGPUsIsExpected(t *testing.T) {
	bySlave := reserve.Allocations{{DeviceID: "GPU-0", Namespace: kube.SlaveNamespace, Pod: "slave"}}
	attached := []ledger.Attachment{{Target: targetIn("p"), SlavePod: "slave", GPU: gpu(0)}}
	own := func(id, container string) reserve.Allocations {
		return reserve.Allocations{{DeviceID: id, Namespace: "ml", Pod: "p", Container: container}}
	}
	requestsOneGPU := []corev1.Container{{Name: "main", Resources: corev1.ResourceRequirements{Limits: corev1.ResourceList{reserve.Resource: resource.MustParse("1")}}}}
	for name, test := range map[string]struct {
		setup    func(*fakeNode, *fakePod)
		expected bool
	}{
		"no allocation":        {func(*fakeNode, *fakePod) {}, false},
		"its own GPU":          {func(n *fakeNode, _ *fakePod) { n.allocations = own("GPU-0", "main") }, true},
		"a replica of the GPU": {func(n *fakeNode, _ *fakePod) { n.allocations = own("GPU-0::3", "main") }, true},
		"another GPU": {func(n *fakeNode, p *fakePod) {
			n.allocations, p.pod.Spec.Containers = own("GPU-1", "main"), requestsOneGPU
		}, false},
		"its sidecar's GPU":           {func(n *fakeNode, _ *fakePod) { n.allocations = own("GPU-0", "sidecar") }, false},
		"an init container's request": {func(_ *fakeNode, p *fakePod) { p.pod.Spec.InitContainers = requestsOneGPU }, true},
		"an attachment":               {func(n *fakeNode, _ *fakePod) { n.allocations, n.state.Attachments = bySlave, attached }, true},
		"a deleted slave pod":         {func(n *fakeNode, _ *fakePod) { n.state.Attachments = attached }, false},
		"an unrelated slave pod":      {func(n *fakeNode, _ *fakePod) { n.allocations = bySlave }, false},
		"a detach under way":          {func(n *fakeNode, p *fakePod) { n.onAllocations = func() { p.opens = nil } }, true},
		"an attachment that the ledger lost": {func(n *fakeNode, _ *fakePod) {
			n.allocations, n.state.Rebuilding, n.slaves = bySlave, true, map[string]reserve.Slave{"slave": {Target: targetIn("p")}}
		}, true},
	} {
		n := &fakeNode{pods: map[string]*fakePod{"p": {opens: gpu(0).Files}}}
		test.setup(n, n.pods["p"])
		found, err := n.auditor().Audit(t.Context(), []device.GPU{gpu(0), gpu(1)})
		if err != nil || test.expected != (len(found) == 0) || !test.expected && len(found[0].GPUs) != 1 {
			t.Errorf("%s: got %+v, %v", name, found, err)
		}
	}
}

func TestAContainerMayHaveTheGPUsOfItsClaims(t *testing.T) {
	claiming := func(name string) []corev1.Container {
		return []corev1.Container{{Name: name, Resources: corev1.ResourceRequirements{Claims: []corev1.ResourceClaim{{Name: "gpus"}}}}}
	}
	firstGPU := reserve.Allocations{{DeviceID: "GPU-0", Namespace: "ml", Pod: "p", Container: "main"}}
	// The container can open two GPUs. The kubelet lists neither an init container's nor those for admin access.
	for name, test := range map[string]struct {
		spec            corev1.PodSpec
		listed          reserve.Allocations
		claimed, blamed int
	}{
		"an init container":               {corev1.PodSpec{InitContainers: claiming("main")}, nil, 2, 0},
		"admin access":                    {corev1.PodSpec{Containers: claiming("main")}, nil, 2, 0},
		"admin access and a GPU":          {corev1.PodSpec{Containers: claiming("main")}, firstGPU, 2, 0},
		"a GPU beyond the claim":          {corev1.PodSpec{Containers: claiming("main")}, firstGPU, 1, 1},
		"more than an unlisted claim has": {corev1.PodSpec{InitContainers: claiming("main")}, nil, 1, 2},
		"a network card beside a GPU": {corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Resources: corev1.ResourceRequirements{
			Limits: corev1.ResourceList{"nvidia.com/gpu": resource.MustParse("1"), "nvidia.com/hostdev": resource.MustParse("8")},
		}}}}, firstGPU, 0, 1},
		"its sidecar's claim": {corev1.PodSpec{Containers: claiming("sidecar")}, nil, 2, 2},
	} {
		p := &fakePod{opens: slices.Concat(gpu(0).Files, gpu(1).Files), pod: corev1.Pod{Spec: test.spec}}
		n := &fakeNode{pods: map[string]*fakePod{"p": p}, allocations: test.listed, claimed: map[string]int{"gpus": test.claimed}}
		found, err := n.auditor().Audit(t.Context(), []device.GPU{gpu(0), gpu(1)})
		if err != nil || len(found) != min(1, test.blamed) || test.blamed > 0 && len(found[0].GPUs) != test.blamed {
			t.Errorf("%s: got %+v, %v", name, found, err)
		}
	}
}

func TestAClaimThatCouldNotBeReadIsReadAgain(t *testing.T) {
	p := &fakePod{opens: gpu(0).Files}
	p.pod.Spec.Containers = []corev1.Container{{Name: "main", Resources: corev1.ResourceRequirements{Claims: []corev1.ResourceClaim{{Name: "gpus"}}}}}
	n := &fakeNode{pods: map[string]*fakePod{"p": p}, claimed: map[string]int{"gpus": 1}, claimErr: api.ErrUnavailable}
	auditor := n.auditor()
	for _, blamed := range []int{1, 0} {
		if found, err := auditor.Audit(t.Context(), []device.GPU{gpu(0)}); err != nil || len(found) != blamed {
			t.Errorf("got %+v, %v, want %d containers", found, err, blamed)
		}
		n.claimErr = nil
	}
}

func TestAccessToTheParentGPUIsNotAccessToAMIGDevice(t *testing.T) {
	mig := gpu(0)
	mig.Files = append(mig.Files, device.File{Number: device.Number{Major: 240, Minor: 12}})
	n := &fakeNode{pods: map[string]*fakePod{"sibling": {opens: mig.Files[:1]}, "unallocated": {opens: mig.Files}}}
	if found, err := n.auditor().Audit(t.Context(), []device.GPU{mig}); err != nil || len(found) != 1 || found[0].Target != targetIn("unallocated") {
		t.Errorf("got %+v, %v", found, err)
	}
}

func TestEveryFailingContainerIsReportedAndTheOthersAreAudited(t *testing.T) {
	broken := errors.New("broken")
	n := &fakeNode{pods: map[string]*fakePod{"kata": {err: api.ErrUnsupported}, "odd": {err: broken}, "other": {err: broken}, "unallocated": {opens: gpu(0).Files}}}
	found, err := n.auditor().Audit(t.Context(), []device.GPU{gpu(0)})
	testenv.WantError(t, err, broken, "ml/odd/main")
	testenv.WantError(t, err, broken, "ml/other/main")
	if len(found) != 1 {
		t.Errorf("got %+v", found)
	}
}

func TestAWarningCostsOneCallHoweverManyPodsThereAre(t *testing.T) {
	n := &fakeNode{pods: map[string]*fakePod{"target": {opens: gpu(0).Files}, "other": {opens: gpu(1).Files}}}
	n.state.Attachments = []ledger.Attachment{{ID: "a", Target: targetIn("target"), GPU: gpu(0)}}
	for i := range 100 {
		n.pods[fmt.Sprint(i)] = &fakePod{}
	}
	auditor, attached := n.auditor(), []api.Attachment{{ID: "a"}}
	auditor.Warner()(attached)
	n.calls.Store(0)
	if got := auditor.Warner()(attached); got != nil || n.calls.Load() != 1 {
		t.Errorf("got %v after %d calls", got, n.calls.Load())
	}

	n.pods["new"] = &fakePod{opens: slices.Concat(gpu(0).Files, gpu(1).Files)}
	if got := auditor.Warner()(attached); len(got) != 1 || !strings.HasPrefix(got[0].Message, "ml/new/main holds GPU 0 (GPU-0) open with PID 7 (python)") {
		t.Errorf("got %v", got)
	}
}

func TestThePeriodicScanFetchesNoPodAndWarningsStillSkipAgents(t *testing.T) {
	agent := &fakePod{opens: gpu(0).Files}
	agent.pod.OwnerReferences = []metav1.OwnerReference{{Kind: "DaemonSet", Controller: new(true)}}
	n := &fakeNode{pods: map[string]*fakePod{"agent": agent}}
	n.state.Attachments = []ledger.Attachment{{ID: "a", Target: targetIn("target"), GPU: gpu(0)}}
	auditor := n.auditor()
	once, cancel := context.WithCancel(t.Context())
	cancel()
	if auditor.Run(once); n.calls.Load() == 0 || n.podFetches.Load() != 0 {
		t.Errorf("%d of the periodic scan's %d calls fetched pods", n.podFetches.Load(), n.calls.Load())
	}
	if got := auditor.Warner()([]api.Attachment{{ID: "a"}}); got != nil || n.podFetches.Load() != 1 {
		t.Errorf("got %v after asking for %d pods", got, n.podFetches.Load())
	}
}
