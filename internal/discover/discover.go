// Package discover finds the node's kubelet, and learns from it the runtime's socket, its folder and the node's name.
package discover

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// What a kubelet uses unless it is told otherwise.
const (
	defaultDir       = "/var/lib/kubelet"
	defaultCRISocket = "/run/containerd/containerd.sock"
	dockershimSocket = "/run/dockershim.sock"
)

// microK8sDir is where MicroK8s's kubelet serves. Under strict confinement it has a root folder of its own.
const microK8sDir = "/var/snap/microk8s/common/var/lib/kubelet"

// Paths lead to the runtime and the kubelet.
type Paths struct {
	CRISocket  string `json:"criSocket"`
	KubeletDir string `json:"kubeletDir"`
}

// or fills in the paths that p lacks.
func (p Paths) or(other Paths) Paths {
	return Paths{CRISocket: cmp.Or(p.CRISocket, other.CRISocket), KubeletDir: cmp.Or(p.KubeletDir, other.KubeletDir)}
}

// Kubelet is a running kubelet.
type Kubelet struct {
	Paths
	// NodeName is empty when nothing says that it differs from the hostname.
	NodeName string
	// Program is the name of its executable: kubelet, or one that has the kubelet built in.
	Program string
	PID     int
	started string
}

// Host is a machine whose files are under Root.
type Host struct {
	Root string
	// Given paths are settings, which are not looked for.
	Given Paths
}

func (h Host) path(parts ...string) string {
	return filepath.Join(append([]string{h.Root}, parts...)...)
}

// Find returns the kubelet that serves PodResources now.
func (h Host) Find() (Kubelet, error) {
	if h.Given.KubeletDir != "" {
		return h.findAt(h.Given.KubeletDir)
	}
	entries, err := os.ReadDir(h.path("proc"))
	if err != nil {
		return Kubelet{}, fmt.Errorf("look for the kubelet: %w", err)
	}
	var hint error
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || !isKubelet(h.executable(pid)) {
			continue
		}
		p, err := h.inspect(pid, true)
		if err != nil {
			continue
		}
		k, err := h.describe(p)
		if err == nil && h.serverOf(podResources(k.KubeletDir)) == pid {
			return h.findAt(k.KubeletDir) // anew, since it may have begun to serve only just now
		}
		hint = cmp.Or(hint, err)
	}
	// A kubelet may itself run in a container, or under any name. Only root can serve in these folders.
	dir := defaultDir
	if h.serverOf(podResources(dir)) == 0 {
		dir = microK8sDir
	}
	k, err := h.findAt(dir)
	if err != nil {
		return Kubelet{}, cmp.Or(hint, err)
	}
	return k, nil
}

func (h Host) findAt(dir string) (Kubelet, error) {
	p, err := h.inspect(h.serverOf(podResources(dir)), false)
	if err != nil {
		return Kubelet{}, noKubelet()
	}
	k, err := h.describe(p)
	// The answer must not depend on whether the search of /proc came just before the kubelet served.
	if h.serverOf(podResources(k.KubeletDir)) != p.pid {
		k.KubeletDir = dir
	}
	// A process that exits loses its memory before its sockets, and would pass for a kubelet without flags.
	if h.executable(p.pid) == "" {
		return Kubelet{}, noKubelet()
	}
	return k, err
}

func noKubelet() error {
	return api.Errorf(api.ErrUnavailable, "waiting for the kubelet: start it, or set kubelet_dir in the config file to the folder that holds its pod-resources/kubelet.sock")
}

// describe says what the kubelet in a process was told.
func (h Host) describe(p process) (Kubelet, error) {
	files := h
	if !p.native {
		files.Root = h.proc(p.pid, "root")
	}
	s, err := files.settingsOf(p)
	if err != nil && h.Given.CRISocket == "" {
		return Kubelet{}, api.Errorf(api.ErrUnavailable, "read the settings of %s (PID %d): %w: restart it, or set cri_socket and kubelet_dir in the config file", filepath.Base(p.executable), p.pid, err)
	}
	if p.isK3s() {
		s.KubeletDir = h.servedDir(p.pid)
	}
	if h.serverOf(dockershimSocket) == p.pid {
		s.CRISocket = dockershimSocket
	}
	return Kubelet{
		Paths:    h.Given.or(s.Paths).or(Paths{CRISocket: defaultCRISocket, KubeletDir: defaultDir}),
		NodeName: s.nodeName, Program: filepath.Base(p.executable), PID: p.pid, started: p.started,
	}, nil
}
