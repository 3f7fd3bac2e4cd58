package cgroup

import (
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

const containerID = "efd30202864c4dba"

func TestFindKnowsOnlyTheContainersProcesses(t *testing.T) {
	testenv.OnCgroups(t, func(t *testing.T, pod testenv.Cgroup) {
		scope := pod.Child("crio-" + containerID)
		h, p := groupOf(t, pod).h, scope.Child("container").Child(containerID).Start()
		check := func(who string, pid int, id string, want bool) {
			t.Helper()
			if g, ok, err := h.Find(pid, id); err != nil || ok != want || ok && g.Path != scope.Path {
				t.Errorf("%s: Find = %q, %v, %v", who, g.Path, ok, err)
			}
		}
		check("its process", p.PID, containerID, true)
		check("another container", p.PID, "0123456789abcdef", false)
		check("no ID", p.PID, "", false)
		check("a stranger", os.Getpid(), containerID, false)
		p.Retire()
		check("a process whose first thread has exited", p.PID, containerID, true)
		p.End(syscall.SIGKILL)
		check("a process that has ended", p.PID, containerID, false)
	})
}

func TestProcsListsAWholeSubtree(t *testing.T) {
	testenv.OnCgroups(t, func(t *testing.T, pod testenv.Cgroup) {
		main, sidecar := pod.Child("main"), pod.Child("sidecar")
		nested := main.Child("nested")
		if pod.V2 {
			sidecar.Child("threads").Write("cgroup.type", "threaded")
		}
		h := groupOf(t, pod).h
		want := map[int]Group{nested.Start().PID: h.Group(nested.Path), sidecar.Start().PID: h.Group(sidecar.Path)}
		if got, err := h.Group(pod.Path).Procs(); err != nil || !maps.Equal(got, want) {
			t.Errorf("got %v, %v, want %v", got, err, want)
		}
	})
}

func TestContainsGoesByWholeNames(t *testing.T) {
	for pair, want := range map[[2]string]bool{{"/a", "/a"}: true, {"/a", "/a/b"}: true, {"/", "/a"}: true, {"/a", "/ab"}: false, {"/a/b", "/a"}: false} {
		if got := (Hierarchy{}).Group(pair[0]).Contains(Hierarchy{}.Group(pair[1])); got != want {
			t.Errorf("%s contains %s: got %v", pair[0], pair[1], got)
		}
	}
}

func FuzzScopeOf(f *testing.F) {
	f.Add("/kubepods.slice/kubepods-pod1.slice/cri-containerd-"+containerID+".scope/container", containerID, "x")
	f.Add("/../"+containerID, containerID, "..")
	f.Add("/a/b", "", "")
	f.Fuzz(func(t *testing.T, leaf, id, below string) {
		scope, ok := scopeOf(leaf, id)
		if !ok {
			return
		}
		above, name := path.Split(scope)
		if id == "" || !strings.HasPrefix(leaf+"/", scope+"/") || !strings.Contains(name, id) || slices.Contains(strings.Split(above, "/"), "..") {
			t.Fatalf("scopeOf(%q, %q) = %q", leaf, id, scope)
		}
		if again, _ := scopeOf(leaf+"/"+below, id); again != scope {
			t.Fatalf("a cgroup %q that the container makes moves its scope from %q to %q", below, scope, again)
		}
	})
}
