package discover

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

var kubeletProgram = regexp.MustCompile(`^(kubelet([-_.]v?[0-9].*)?|kubelite|k3s(-server|-agent)?)$`)

// isKubelet goes by the executable: a process chooses its own name and arguments, also across a setuid exec.
func isKubelet(executable string) bool { return kubeletProgram.MatchString(filepath.Base(executable)) }

// process is what /proc says of one.
type process struct {
	pid        int
	started    string
	executable string
	cwd        string
	args, env  []string
	// native says that it runs as the host's root on the host's files, which no tenant can arrange.
	native bool
}

func (h Host) proc(pid int, name string) string { return h.path("proc", strconv.Itoa(pid), name) }

func (h Host) link(pid int, name string) string {
	target, _ := os.Readlink(h.proc(pid, name)) // a process that has ended has none
	return target
}

func (h Host) text(pid int, name string) string {
	text, _ := os.ReadFile(h.proc(pid, name)) // likewise
	return string(text)
}

func (h Host) executable(pid int) string {
	return strings.TrimSuffix(h.link(pid, "exe"), " (deleted)") // as after an upgrade
}

// started tells a process from a later one with its PID. It is empty once the process has ended.
func (h Host) started(pid int) string {
	stat := h.text(pid, "stat")
	fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:])
	if len(fields) < 20 || fields[0] == "Z" {
		return ""
	}
	return fields[19]
}

// inspect fails for a process in a pod, and with nativeOnly for any that is not native. It does so before it reads
// the process's memory or its root folder, on either of which a tenant can keep it waiting.
func (h Host) inspect(pid int, nativeOnly bool) (process, error) {
	p := process{pid: pid, started: h.started(pid)}
	if strings.Contains(h.text(pid, "cgroup"), "kubepods") && !strings.Contains(h.text(1, "cgroup"), "kubepods") {
		return process{}, errors.New("the process is in a pod")
	}
	if p.native = strings.Contains(h.text(pid, "status"), "\nUid:\t0\t0\t0\t0\n") && h.sharesWithInit(pid); nativeOnly && !p.native {
		return process{}, errors.New("the process is not the host's root")
	}
	p.executable, p.cwd = h.executable(pid), h.link(pid, "cwd")
	p.args, p.env = strings.Split(h.text(pid, "cmdline"), "\x00"), strings.Split(h.text(pid, "environ"), "\x00")
	if p.started == "" || p.started != h.started(pid) {
		return process{}, errors.New("the process has ended")
	}
	return p, nil
}

// sharesWithInit compares root folders and not mount namespaces, since a unit may have one of its own.
func (h Host) sharesWithInit(pid int) bool {
	if h.link(pid, "ns/user") != h.link(1, "ns/user") || h.link(pid, "ns/pid") != h.link(1, "ns/pid") {
		return false
	}
	root, err := os.Stat(h.proc(pid, "root"))
	initRoot, initErr := os.Stat(h.proc(1, "root"))
	return err == nil && initErr == nil && os.SameFile(root, initRoot)
}

func (p process) getenv(name string) string {
	for _, entry := range p.env {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

// absolute returns a path as the process understands it. An empty one stays so.
func (p process) absolute(path string) string { return under(p.cwd, path) }

func under(dir, path string) string {
	switch {
	case path == "":
		return ""
	case filepath.IsAbs(path):
		return filepath.Clean(path)
	}
	return filepath.Join("/", dir, path)
}
