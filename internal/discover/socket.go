package discover

import (
	"os"
	"path/filepath"
	"regexp"

	"golang.org/x/sys/unix"
)

// boundSocket finds an inode and a kubelet's folder in /proc/net/unix. A socket keeps the name that it was bound to,
// and the kubelet binds a temporary one beside kubelet.sock.
var boundSocket = regexp.MustCompile(`(?m)^\S+(?: +\S+){5} +([0-9]+) (/.*)/pod-resources/[^/\n]+$`)

func podResources(dir string) string { return filepath.Join(dir, "pod-resources", "kubelet.sock") }

// serverOf returns the PID that listens on a socket, or 0. The kernel answers, so a server that hangs counts.
func (h Host) serverOf(socket string) int {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer func() { _ = unix.Close(fd) }()
	if unix.Connect(fd, &unix.SockaddrUnix{Name: h.path(socket)}) != nil {
		return 0
	}
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0
	}
	return int(peer.Pid)
}

// servedDir returns the folder in which a process serves PodResources, or "" if that cannot be told.
func (h Host) servedDir(pid int) (dir string) {
	own := map[string]bool{}
	descriptors, _ := os.ReadDir(h.proc(pid, "fd")) // a process that has ended has none
	for _, fd := range descriptors {
		own[h.link(pid, "fd/"+fd.Name())] = true
	}
	for _, match := range boundSocket.FindAllStringSubmatch(h.text(pid, "net/unix"), -1) {
		if !own["socket:["+match[1]+"]"] {
			continue
		}
		if dir != "" && dir != match[2] { // anyone can add a line, with a newline in a socket's name
			return ""
		}
		dir = match[2]
	}
	return dir
}
