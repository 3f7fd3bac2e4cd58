package discover

import (
	"os"
	"syscall"
	"testing"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestKubeadm(t *testing.T) {
	s := newStage(t)
	s.kubeconfig("/etc/kubernetes/kubelet.conf", "gpu-1")
	s.write("/var/lib/kubelet/config.yaml", "kind: KubeletConfiguration\ncontainerRuntimeEndpoint: \"\"\n")
	const command = "/usr/bin/kubelet --kubeconfig=/etc/kubernetes/kubelet.conf --config var/lib/kubelet/config.yaml --config-dir=/etc/kubelet.d"
	s.kubelet(defaultDir, command)
	s.wantFound(defaultCRISocket, defaultDir, "gpu-1")

	s.write("/var/lib/kubelet/config.yaml", "containerRuntimeEndpoint: unix:///var/run/crio/crio.sock\n")
	s.wantFound("/run/crio/crio.sock", defaultDir, "gpu-1")

	s.write("/etc/kubelet.d/10.conf", "containerRuntimeEndpoint: unix:///first.sock\n")
	s.write("/etc/kubelet.d/20.conf", `{"containerRuntimeEndpoint": "/second.sock"}`)
	s.write("/etc/kubelet.d/30.conf", "maxPods: 3\n")
	s.write("/etc/kubelet.d/40.conf.off", "containerRuntimeEndpoint: /off.sock\n")
	s.wantFound("/second.sock", defaultDir, "gpu-1")

	s.kubelet("/data/k", command+" --root-dir=/other --root_dir /data/k/ --container-runtime-endpoint=unix:///flag.sock --hostname-override=GPU-2")
	s.symlink(own("exe"), "/usr/bin/kubelet (deleted)")
	s.wantFound("/flag.sock", "/data/k", "gpu-2")
}

func TestDockershimBesideDockersContainerd(t *testing.T) {
	s := newStage(t)
	s.kubelet(defaultDir, "/usr/bin/kubelet --network-plugin=cni")
	s.listen(defaultCRISocket)
	s.write(dockershimSocket, "") // left behind, and served by nobody
	s.wantFound(defaultCRISocket, defaultDir, "")
	s.listen(dockershimSocket)
	s.wantFound(dockershimSocket, defaultDir, "")
}

func TestOnlyTheHostsOwnKubeletIsBelieved(t *testing.T) {
	for name, differ := range map[string]func(stage){
		"a container's files":   func(s stage) { s.symlink(own("root"), s.t.TempDir()) },
		"a user namespace":      func(s stage) { s.symlink(own("ns/user"), "user:[2]") },
		"a PID namespace":       func(s stage) { s.symlink(own("ns/pid"), "pid:[2]") },
		"a pod's cgroup":        func(s stage) { s.write(own("cgroup"), "0::/kubepods.slice/x.scope\n") },
		"another user":          func(s stage) { s.write(own("status"), "Name:\tx\nUid:\t1000\t0\t0\t0\n") },
		"a kubelet by its name": func(s stage) { s.symlink(own("exe"), "/usr/bin/sudo") },
		"not serving yet":       func(s stage) { s.vacant(podResources("/tenant")) },
		"ended":                 func(s stage) { s.vacant(own("stat")) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newStage(t)
			s.kubelet("/tenant", "/kubelet --root-dir=/tenant --container-runtime-endpoint=/tenant/cri.sock")
			s.wantFound("/tenant/cri.sock", "/tenant", "")
			differ(s)
			_, err := s.Find()
			testenv.WantError(t, err, api.ErrUnavailable, "waiting for the kubelet")
		})
	}
}

func TestAKubeletInAContainerIsKnownByTheUsualFolder(t *testing.T) {
	s := newStage(t)
	s.kubelet(defaultDir, "/hyperkube kubelet --config=/config")
	s.write("/container/config", "containerRuntimeEndpoint: unix:///run/cri-dockerd.sock")
	s.symlink(own("root"), s.path("container"))
	s.wantFound("/run/cri-dockerd.sock", defaultDir, "")

	s.write(own("cgroup"), "0::/kubepods/pod1/a\n")
	_, err := s.Find()
	testenv.WantError(t, err, api.ErrUnavailable, "waiting for the kubelet")
}

// The search of /proc passes over this kubelet for its name. It does the same to any that serves a moment later.
func TestTheUsualFolderMayLeadToTheKubeletsOwn(t *testing.T) {
	s := newStage(t)
	s.kubelet(defaultDir, "/opt/agent --root-dir=/data/kubelet")
	s.wantFound(defaultCRISocket, defaultDir, "")
	s.symlink("/data/kubelet", s.path(defaultDir))
	s.wantFound(defaultCRISocket, "/data/kubelet", "")
}

func TestSettingsOverrideWhatIsFoundOrUnreadable(t *testing.T) {
	s := newStage(t)
	s.kubelet(defaultDir, "/usr/bin/kubelet --config=/gone.yaml")
	_, err := s.Find()
	testenv.WantError(t, err, api.ErrUnavailable, "gone.yaml")
	s.Given.CRISocket = "/given.sock"
	s.wantFound("/given.sock", defaultDir, "")

	s.Given = Paths{KubeletDir: "/given"}
	s.kubelet("/given", "/opt/agent --container-runtime-endpoint=/found.sock")
	s.wantFound("/found.sock", "/given", "")
}

func TestAFollowerKeepsToTheLastKubelet(t *testing.T) {
	s := newStage(t)
	file := s.path("kubelet.json")
	f := Follow(s.Host, file)
	look := func(running bool, want Paths) {
		t.Helper()
		if _, err := f.Look(); running != (err == nil) || f.Paths() != want {
			t.Fatalf("got %+v, %v, want %+v", f.Paths(), err, want)
		}
		testenv.Must(t, f.Remember())
	}
	look(false, Paths{defaultCRISocket, defaultDir})

	s.write("/config", "containerRuntimeEndpoint: /a.sock")
	s.kubelet("/k", "/bin/kubelet --root-dir=/k --config=/config")
	look(true, Paths{"/a.sock", "/k"})
	s.write("/config", "containerRuntimeEndpoint: /b.sock")
	look(true, Paths{"/a.sock", "/k"})
	s.write(own("stat"), stat(200)) // it has restarted
	look(true, Paths{"/b.sock", "/k"})

	testenv.Must(t, os.RemoveAll(s.path(own(""))))
	look(false, Paths{"/b.sock", "/k"})
	f = Follow(s.Host, file)
	look(false, Paths{"/b.sock", "/k"})
	s.Given.CRISocket = "/given.sock"
	f = Follow(s.Host, file)
	look(false, Paths{"/given.sock", "/k"})
	s.write("kubelet.json", `{"kubeletDir": "/k`)
	f = Follow(s.Host, file)
	look(false, Paths{"/given.sock", defaultDir})
}

func TestAFollowerThatCannotRememberSaysSoAndGoesOn(t *testing.T) {
	s := newStage(t)
	s.kubelet("/k", "/bin/kubelet --root-dir=/k")
	f := Follow(s.Host, s.path("state/kubelet.json"))
	_, err := f.Look()
	testenv.Must(t, err)
	if f.Remember() == nil {
		t.Error("no error without the folder")
	}
	testenv.Must(t, os.Mkdir(s.path("state"), 0o700))
	testenv.Must(t, f.Remember())
	if got := Follow(s.Host, s.path("state/kubelet.json")).Paths(); got.KubeletDir != "/k" {
		t.Errorf("the next follower starts with %+v", got)
	}
}

func TestAKubeletThatIsExitingDoesNotPassForOneWithoutFlags(t *testing.T) {
	s := newStage(t)
	s.kubelet(defaultDir, "/usr/bin/kubelet --container-runtime-endpoint=/run/crio/crio.sock")
	s.vacant(own("exe"))
	s.write(own("cmdline"), "")
	_, err := s.Find()
	testenv.WantError(t, err, api.ErrUnavailable, "waiting for the kubelet")
}

// A FIFO stands for a file of /proc whose process holds the lock on its own memory.
func TestAnImpostorCannotKeepTheSearchWaiting(t *testing.T) {
	for file, text := range map[string]string{"cgroup": "0::/kubepods.slice/x\n", "status": "Name:\tx\nUid:\t1000\t1000\t1000\t1000\n"} {
		s := newStage(t)
		s.run(2, "/tmp/kubelet")
		s.write("/proc/2/"+file, text)
		testenv.Must(t, syscall.Mkfifo(s.vacant("/proc/2/cmdline"), 0o600))
		s.kubelet(defaultDir, "/usr/bin/kubelet")
		s.wantFound(defaultCRISocket, defaultDir, "")
	}
}
