package e2e

import (
	"fmt"
	"strconv"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// classOf creates a DeviceClass that selects one GPU.
func (s *scene) classOf(name string, gpu api.GPU) {
	s.createDRAObject("deviceclasses", name, fmt.Sprintf(`{"selectors": [{"cel": {"expression": "device.attributes['gpu.nvidia.com'].uuid == '%s'"}}]}`, gpu.UUID))
}

func (s *scene) freeGPUs() (gpus []api.GPU) {
	for _, gpu := range s.inventory() {
		if gpu.UUID != s.stage.resident.attachment.GPU.UUID {
			gpus = append(gpus, gpu)
		}
	}
	return gpus
}

func (s *scene) reloadUntilEnd(settings string) {
	s.reloadConfig(settings)
	s.Cleanup(func() { s.reloadConfig("") })
}

func chosenGPUIsOneClaim(s *scene) {
	c, created := s.pod("target"), s.countNewSlavePods()
	var attached []api.Attachment
	for _, gpu := range []api.GPU{s.freeGPUs()[free-1], s.freeGPUs()[0]} {
		got := s.attach(c, "--gpu", strconv.Itoa(gpu.Index))
		s.must(equal("the GPU", uuids(got), []string{gpu.UUID}))
		attached = append(attached, got...)
	}
	gang := s.attach(c, count(2), "--gang")
	s.wantOnly(c, append(attached, gang...)...)
	s.wantClass(gang[0], testnode.GPUClass)
	s.detach(c)
	if n := created.Load(); n != 3 {
		s.Errorf("two chosen GPUs and a gang took %d slave pods, want 3", n)
	}
}

func requestAndSettingChooseTheClass(s *scene) {
	c, gpus := s.pod("target"), s.freeGPUs()
	s.classOf("large", gpus[1])
	s.classOf("small", gpus[2])
	s.wantError(s.Ctl("attach", c.Target(), "--device-class=huge"), api.ErrNotFound, `no DeviceClass "huge"`, "kubectl get deviceclasses")
	s.wantError(s.Ctl("attach", c.Target(), "--device-class=huge", "--dry-run"), api.ErrNotFound, `no DeviceClass "huge"`)
	s.wantError(s.Ctl("attach", c.Target(), "--device-class=../pods"), api.ErrInvalid, "not the name of a DeviceClass")

	s.reloadUntilEnd("[slave_pod]\ndevice_class = \"small\"\n")
	byDefault := s.attach(c)
	byName := s.ctl("scale", c.Target(), count(2), "--device-class=large").Attachments
	s.must(equal("the GPU of the default class", uuids(byDefault), []string{gpus[2].UUID}))
	s.must(equal("the GPU of the named class", uuids(byName), []string{gpus[1].UUID}))
	s.wantClass(byName[0], "large")
	s.wantError(s.Ctl("attach", c.Target()), api.ErrInsufficient, "DeviceClass small")

	// The default class does not select this GPU, and must not keep it from being reserved again.
	s.ForceDeletePod(testnode.SlaveNamespace, byName[0].SlavePod)
	s.awaitEvent(c, "GPURestored", gpus[1].UUID)
	s.awaitOnly(c, byDefault[0], byName[0])
	s.detach(c)
}

func waitingForAClassHoldsUpNobody(s *scene) {
	owner, waiter, other := s.pod("owner"), s.pod("waiter"), s.pod("other")
	gpu := s.attach(owner)[0].GPU
	s.classOf("large", gpu)
	answer := s.background("attach", waiter.Target(), "--device-class=large", "--wait=10m")
	s.awaitReason(1, "DeviceClass large")
	s.attach(other, count(free-1))
	s.detach(other)
	s.detach(owner)
	s.must(equal("the waiter's GPU", uuids(s.wantServed(answer(), 1)), []string{gpu.UUID}))
	s.detach(waiter)
}

func sharingModesAreRefused(s *scene) {
	c := s.pod("target")
	for name, strategy := range map[string]string{"mps": "MPS", "sliced": "TimeSlicing"} {
		s.createDRAObject("deviceclasses", name, fmt.Sprintf(`{"config": [{"opaque": {"driver": "gpu.nvidia.com", "parameters":
			{"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": {"strategy": %q}}}}]}`, strategy))
	}
	s.wantError(s.Ctl("attach", c.Target(), "--device-class=mps"), api.ErrUnsupported, "MPS", "choose a class without sharing")
	s.attach(c, "--device-class=sliced", "--dry-run")

	// These slices are staged as the driver would publish them with its alpha feature gates. It is suspended, since it would delete them.
	resume := s.hang(testnode.DRADriverUnit)
	for kind, reason := range map[string]string{"vfio": "PassthroughSupport", "mig": "DynamicMIG"} {
		remove := s.createDRAObject("resourceslices", kind, fmt.Sprintf(`{"driver": "gpu.nvidia.com", "nodeName": %q,
			"pool": {"name": "staged", "generation": 1, "resourceSliceCount": 1},
			"devices": [{"name": "gpu-%[2]s-0", "attributes": {"type": {"string": %[2]q}}}]}`, s.Node.Name, kind))
		s.awaitFinding("device-plugin", api.CheckFail, reason)
		s.wantError(s.Ctl("attach", c.Target()), api.ErrUnsupported, reason)
		remove()
	}
	resume()
	s.awaitSound()
}

func staticMIGDevicesAreClaimed(s *scene) {
	defer s.splitIntoMIG("mixed")()
	const small = "nvidia.com/mig-1g.10gb"
	layout, a, b := s.migLayout("mixed"), s.pod("a"), s.pod("b")
	s.awaitSound()
	s.wantError(s.Ctl("attach", a.Target(), "--device-class", testnode.MIGClass), api.ErrInvalid, "--resource", small, "nvidia.com/mig-3g.40gb")
	ofA := s.attach(a, "--resource", small)
	s.wantClass(ofA[0], testnode.MIGClass)
	s.wantMIG(a, layout, ofA...)

	ordinary := s.pod("ordinary", withLimits(map[string]int64{small: 1}))
	s.wantError(s.Ctl("attach", b.Target(), "--resource", small), api.ErrInsufficient, a.Target(), ordinary.Target())
	s.awaitSound()
	s.DiscardPod(ordinary.Namespace, ordinary.Pod)
	ofB := s.attach(b, "--resource", small, "--device-class", testnode.MIGClass)
	s.loseLedger(append(ofA, ofB...)...)
	s.detach(a)
	s.wantMIG(a, layout)
	s.wantMIG(b, layout, ofB...)
	s.detach(b)

	whole := s.attach(a) // the default class has only whole GPUs
	s.must(equal("the resource", []string{whole[0].Resource}, []string{"nvidia.com/gpu"}))
	s.detach(a)
}

func nothingIsPreemptedForAClaim(s *scene) {
	s.Exec("kubectl", "create", "priorityclass", "high", "--value=1000")
	s.Cleanup(func() { s.Exec("kubectl", "delete", "priorityclass", "high") })
	s.reloadUntilEnd("[slave_pod]\npriority = \"target\"\n")
	c := s.pod("notebook", func(pod *corev1.Pod) { pod.Spec.PriorityClassName = "high" })
	batch := s.pod("batch", testnode.WithGPUs(free))
	s.wantError(s.Ctl("attach", c.Target()), api.ErrInsufficient, "ask for fewer, or free one")

	// Its priority still counts among the pods that are pending.
	rival := s.pendingRival()
	answer := s.background("attach", c.Target(), count(2), "--wait=10m")
	s.awaitPlaceholders(2)
	outlastSchedulerBackoff()
	if !s.Alive(batch.PID) {
		s.Error("the batch pod was preempted, so the manual is out of date")
	}
	s.DiscardPod(batch.Namespace, batch.Pod)
	s.wantServed(answer(), 2)
	s.wantPending(rival)
	s.ForceDeletePod(rival.Namespace, rival.Name)
	s.detach(c)
}

// A cluster that an earlier release has set up grants nothing for DRA.
func oldSetupIsNamedAsTheCause(s *scene) {
	c := s.pod("target")
	setUpAgain := s.untilEnd(s.Setup)
	s.Sh(`kubectl get clusterrole gpuhotplug -o json | jq '.rules |= map(select(.apiGroups[0] != "resource.k8s.io"))' | kubectl replace -f -`)
	s.Await("the permission is gone", func() error { return s.doctor().has("permissions", api.CheckWarn, "DRA") })
	s.killDaemon()
	s.wantError(s.Ctl("attach", c.Target()), api.ErrDenied, "resourceslices", "gpuhotplugctl setup")
	setUpAgain()
	s.awaitSound()
}
