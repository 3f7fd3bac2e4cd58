package testnode

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// Containers are found and entered through runc, which works while the API server, kubelet or containerd is down.
// As with `kubectl exec`, which ends in the same call, a process gets the container's cgroup, user and capabilities.
const (
	bundles  = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"
	runcRoot = "/run/containerd/runc/k8s.io"
)

// Container is one run of a container.
type Container struct {
	Namespace, Pod, PodUID, Name string
	ID                           string
	// PID is its first process, as the node and the daemon number it.
	PID int
}

// Target returns the container's pod as gpuhotplugctl takes it.
func (c Container) Target() string { return c.Namespace + "/" + c.Pod }

// Containers returns the running containers, those of slave pods included.
func (n *Node) Containers() []Container {
	dirs, _ := filepath.Glob(n.Path(bundles + "/*")) // the pattern is sound
	var running []Container
	for _, dir := range dirs {
		if c, ok := n.readBundle(dir); ok {
			running = append(running, c)
		}
	}
	return running
}

// readBundle reports false for a sandbox, and for a container that has not started or has ended.
func (n *Node) readBundle(dir string) (Container, bool) {
	var spec struct{ Annotations map[string]string }
	text, specErr := os.ReadFile(dir + "/config.json")
	pid, pidErr := os.ReadFile(dir + "/init.pid")
	if errors.Join(specErr, pidErr, json.Unmarshal(text, &spec)) != nil {
		return Container{}, false
	}
	cri := func(key string) string { return spec.Annotations["io.kubernetes.cri."+key] }
	c := Container{
		Namespace: cri("sandbox-namespace"), Pod: cri("sandbox-name"), PodUID: cri("sandbox-uid"),
		Name: cri("container-name"), ID: filepath.Base(dir),
	}
	c.PID, _ = strconv.Atoi(string(pid)) // 0 is not alive
	_, err := os.Stat(n.Path(runcRoot + "/" + c.ID + "/exec.fifo"))
	return c, c.Name != "" && err != nil && n.Alive(c.PID)
}

// AwaitContainer waits until a container of a created pod runs.
func (n *Node) AwaitContainer(pod *corev1.Pod, name string) (found Container) {
	n.t.Helper()
	n.Await("container "+name+" of pod "+pod.Name+" runs", func() error {
		for _, found = range n.Containers() {
			if found.PodUID == string(pod.UID) && found.Name == name {
				return nil
			}
		}
		return errors.New("it does not")
	})
	return found
}

// Alive reports whether the node has this process, and not as a zombie.
func (n *Node) Alive(pid int) bool {
	status, err := os.ReadFile(n.Path("/proc/" + strconv.Itoa(pid) + "/status"))
	return err == nil && !strings.Contains(string(status), "\nState:\tZ")
}

// CommandIn returns a command that runs in a container.
func (n *Node) CommandIn(c Container, args ...string) *exec.Cmd {
	// The daemon freezes a container for a moment now and then.
	return n.Command(append([]string{"runc", "--root", runcRoot, "exec", "--ignore-paused", c.ID}, args...)...)
}

// TryIn runs a command that may fail in a container.
func (n *Node) TryIn(c Container, args ...string) Output { return run(n.CommandIn(c, args...)) }

// ExecIn runs a command that must succeed in a container, and returns its trimmed stdout.
func (n *Node) ExecIn(c Container, args ...string) string {
	n.t.Helper()
	return n.succeed(args, n.TryIn(c, args...))
}

// Probe runs /probe in a container. test/README.md lists its arguments.
func (n *Node) Probe(c Container, args ...string) string {
	n.t.Helper()
	return n.ExecIn(c, append([]string{"/probe"}, args...)...)
}
