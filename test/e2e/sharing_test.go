package e2e

import (
	"fmt"
	"net/http"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// timeSlice restarts the device plugin with these sharing settings, and waits until the scheduler knows the replicas.
func (s *scene) timeSlice(settings, resource string, replicas int) (undo func()) {
	s.Helper()
	const dropIn = "/etc/systemd/system/nvidia-device-plugin.service.d/sharing.conf"
	const restart = "systemctl daemon-reload; systemctl restart nvidia-device-plugin"
	s.WriteFile("/etc/sharing.yaml", "version: v1\nsharing:\n  timeSlicing: "+settings+"\n")
	s.Sh(`mkdir -p "${1%/*}"; printf '[Service]\nEnvironment=CONFIG_FILE=/etc/sharing.yaml\n' >"$1"; `+restart, dropIn)
	undo = s.untilEnd(func() {
		s.Sh(`rm "$1"; `+restart, dropIn)
		s.awaitAllocatable(string(testnode.GPUResource), s.GPUs)
	})
	s.awaitAllocatable(resource, replicas)
	return undo
}

func (s *scene) awaitAllocatable(resource string, want int) {
	s.Helper()
	s.Await(fmt.Sprintf("the node has %d %s", want, resource), func() error {
		var node corev1.Node
		err := s.API(http.MethodGet, "/api/v1/nodes/"+s.Node.Name, nil, &node)
		if got := node.Status.Allocatable[corev1.ResourceName(resource)]; err == nil && got.Value() != int64(want) {
			err = fmt.Errorf("it has %v", &got)
		}
		return err
	})
}

// distinct keeps one attachment for each GPU.
func distinct(list []api.Attachment) (gpus []api.Attachment) {
	for _, a := range list {
		if !slices.Contains(uuids(gpus), a.GPU.UUID) {
			gpus = append(gpus, a)
		}
	}
	return gpus
}

func replicasAreCounted(s *scene) {
	defer s.timeSlice("{resources: [{name: nvidia.com/gpu, replicas: 2}]}", "nvidia.com/gpu", 2*s.GPUs)()
	c, other := s.pod("target"), s.pod("other")
	s.wantError(s.Ctl("attach", c.Target(), "--gpu", "0"), api.ErrUnsupported, "shared")
	all := s.attach(c, count(2*s.GPUs))
	s.wantAccess(c, distinct(all)...)
	s.wantError(s.Ctl("attach", other.Target()), api.ErrInsufficient)

	// One of two replicas goes: the GPU stays, and so its holder is no obstacle.
	first := all[0]
	h := s.hold(c, "hold", device(first))
	s.ctl("detach", "--id", first.ID)
	s.wantAccess(c, distinct(all)...)

	// Another container gets that replica, which is no conflict, and is not held up by the first one's holder.
	shared := s.attach(other)
	s.must(equal("the replica that was free", uuids(shared), []string{first.GPU.UUID}))
	s.wantAccess(other, shared...)

	// A replica that loses its slave pod is reserved again.
	s.ForceDeletePod(testnode.SlaveNamespace, shared[0].SlavePod)
	s.awaitEvent(other, "GPURestored", first.GPU.UUID)
	s.wantAccess(other, shared...)
	s.detach(other)
	s.wantAlive(h)

	s.wantError(s.Ctl("detach", c.Target(), "--gpu", first.GPU.UUID), api.ErrBusy)
	s.detach(c, "--force")
	s.wantEnded(h)
	s.wantOnly(c)
}

func renamedReplicasAreFound(s *scene) {
	const shared = "nvidia.com/gpu.shared"
	defer s.timeSlice("{renameByDefault: true, resources: [{name: nvidia.com/gpu, replicas: 2}]}", shared, 2*s.GPUs)()
	c := s.pod("target")
	got := s.attach(c)
	if got[0].Resource != shared {
		s.Errorf("the resource is %s, want %s", got[0].Resource, shared)
	}
	got = append(got, s.attach(c, "--resource", shared)...)
	s.wantAccess(c, distinct(got)...)
	s.wantError(s.Ctl("attach", c.Target(), "--resource", "nvidia.com/gpu"), api.ErrInvalid, shared)
	s.detach(c)
	s.wantOnly(c)
}
