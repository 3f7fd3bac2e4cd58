package discover

import (
	"fmt"
	"testing"
)

// The layouts follow each project's source. An unrelated containerd runs beside each.

func TestK3sRuntime(t *testing.T) {
	const dockerd = "/run/k3s/cri-dockerd/cri-dockerd.sock"
	s := newStage(t)
	s.listen(defaultCRISocket)
	s.run(2, "/var/lib/rancher/k3s/data/0a1b/bin/k3s kubectl get pods")
	s.kubelet(defaultDir, "/var/lib/rancher/k3s/data/0a1b/bin/k3s agent")
	s.kubeconfig("/var/lib/rancher/k3s/agent/kubelet.kubeconfig", "edge-5f3a")
	s.wantFound(k3sCRISocket, defaultDir, "edge-5f3a")

	s.write("/var/lib/rancher/k3s/agent/etc/crictl.yaml", "runtime-endpoint: unix://"+dockerd+"\n")
	s.wantFound(dockerd, defaultDir, "edge-5f3a")

	// --docker with --container-runtime-endpoint
	s.write("/var/lib/rancher/k3s/agent/etc/crictl.yaml", "runtime-endpoint: /run/other-docker.sock\n")
	s.write("/var/lib/rancher/k3s/agent/etc/kubelet.conf.d/00-k3s-defaults.conf", "containerRuntimeEndpoint: unix://"+dockerd+"\n")
	s.wantFound(dockerd, defaultDir, "edge-5f3a")
}

func TestK3sDataFolder(t *testing.T) {
	s := newStage(t)
	for _, name := range []string{"unpacked", "configured", "dropped-in", "working"} {
		s.kubeconfig("/"+name+"/agent/kubelet.kubeconfig", name)
	}
	s.kubelet(defaultDir, "/unpacked/data/0a1b/bin/k3s server")
	s.wantFound(k3sCRISocket, defaultDir, "unpacked")
	s.write(k3sConfig, "data-dir: /overridden-by-a-flag\n")
	s.wantFound(k3sCRISocket, defaultDir, "unpacked")
	s.write(k3sConfig, "data-dir: /configured\n")
	s.write(k3sConfig+".d/a.yaml.off", "data-dir: /working\n")
	s.wantFound(k3sCRISocket, defaultDir, "configured")
	s.write(k3sConfig+".d/b.YML", "data-dir: /dropped-in\n")
	s.wantFound(k3sCRISocket, defaultDir, "dropped-in")
	s.symlink(own("cwd"), "/working/server")
	s.wantFound(k3sCRISocket, defaultDir, "working")
}

func TestK3sKubeletFolderIsKnownByItsSocket(t *testing.T) {
	line := func(inode int, name string) string {
		return fmt.Sprintf("0000000000000000: 00000002 00000000 00010000 0001 01 %5d %s\n", inode, name)
	}
	s := newStage(t)
	s.kubelet("/big disk/k", "/var/lib/rancher/k3s/data/0a1b/bin/k3s server")
	s.listen(podResources(defaultDir))
	s.listen(podResources("/tenant"))
	s.symlink(own("fd/7"), "socket:[71]")
	s.symlink(own("fd/8"), "socket:[72]")
	sockets := line(70, "/tenant/pod-resources/1") + line(71, "/var/lib/kubelet/device-plugins/kubelet.sock") + line(72, "/big disk/k/pod-resources/2919")
	s.write(own("net/unix"), sockets)
	s.wantFound(k3sCRISocket, "/big disk/k", "")

	s.write(own("net/unix"), sockets+line(73, "@x\n"+line(72, "/tenant/pod-resources/1")))
	s.wantFound(k3sCRISocket, defaultDir, "")
}

func TestRKE2(t *testing.T) {
	const dropIns = "/var/lib/rancher/rke2/agent/etc/kubelet.conf.d"
	const command = "/var/lib/rancher/rke2/data/v1.33/bin/kubelet --volume-plugin-dir=/var/lib/kubelet/volumeplugins --hostname-override=worker"
	s := newStage(t)
	s.listen(defaultCRISocket)
	s.kubelet(defaultDir, command+" --container-runtime-endpoint=unix://"+k3sCRISocket) // older releases
	s.wantFound(k3sCRISocket, defaultDir, "worker")

	s.write(dropIns+"/00-rke2-defaults.conf", "containerRuntimeEndpoint: unix://"+k3sCRISocket)
	s.kubelet(defaultDir, command+" --config-dir="+dropIns)
	s.wantFound(k3sCRISocket, defaultDir, "worker")
	s.write(dropIns+"/20-cli-config-dir/own.conf", "containerRuntimeEndpoint: unix:///run/crio/crio.sock")
	s.wantFound("/run/crio/crio.sock", defaultDir, "worker")
}

func TestK0s(t *testing.T) {
	s := newStage(t)
	s.listen(defaultCRISocket)
	s.write("/run/k0s/kubelet/config.yaml", "containerRuntimeEndpoint: unix:///run/k0s/containerd.sock\n")
	s.kubelet("/var/lib/k0s/kubelet", "/var/lib/k0s/bin/kubelet --root-dir=/var/lib/k0s/kubelet --config=/run/k0s/kubelet/config.yaml "+
		"--kubeconfig=/var/lib/k0s/kubelet.conf --containerd=/run/k0s/containerd.sock --hostname-override=worker")
	s.wantFound("/run/k0s/containerd.sock", "/var/lib/k0s/kubelet", "worker")
}

func TestMicroK8s(t *testing.T) {
	const common, data = "/var/snap/microk8s/common", "/var/snap/microk8s/7"
	const args = `--kubeconfig=${SNAP_DATA}/credentials/kubelet.config
--root-dir=${SNAP_COMMON}/var/lib/kubelet
--eviction-hard="memory.available<100Mi"
--container-runtime-endpoint=${SNAP_COMMON}/run/containerd.sock
# --root-dir=/old
`
	s := newStage(t)
	s.listen(defaultCRISocket)
	s.kubelet(microK8sDir, "/snap/microk8s/7/kubelite --kubelet-args-file="+data+"/args/kubelet --kubeconfig-file="+data+"/credentials/client.config")
	s.write(own("environ"), "SNAP_DATA="+data+"\x00SNAP_COMMON="+common+"\x00")
	s.write(data+"/args/kubelet", args)
	s.kubeconfig(data+"/credentials/kubelet.config", "worker")
	s.wantFound(common+"/run/containerd.sock", microK8sDir, "worker")

	s.write("/snap-root"+data+"/args/kubelet", args+`--hostname-override "confined"`)
	s.symlink(own("root"), s.path("snap-root"))
	s.wantFound(common+"/run/containerd.sock", microK8sDir, "confined")
}
