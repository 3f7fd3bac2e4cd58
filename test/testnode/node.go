// Package testnode drives the throw-away node of test/node from Go tests, as an operator would.
//
// A method that returns no error fails the test, so call it only from the test's goroutine.
package testnode

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// Flavour is the kind of node to boot. The zero value is v2, systemd, containerd 2, runc, the device plugin and 4 GPUs.
type Flavour struct {
	Cgroup  string // v2 or v1
	Driver  string // systemd or cgroupfs
	Runtime string // containerd, containerd-1.6 or dockershim
	OCI     string // runc or crun
	GPUs    int
	// Allocator is [DevicePlugin] or [DRA]. It is what the node boots with, and [Node.UsesDRA] follows a switch.
	Allocator string
	// Hybrid mounts cgroup v2, without controllers, beside v1.
	Hybrid bool
	// Chart says that the daemon comes from the Helm chart instead of the package.
	Chart bool
}

// Node is a running node, as one test sees it.
type Node struct {
	*machine
	t testing.TB
}

// machine is what the tests that share a node have in common.
type machine struct {
	Flavour
	// Name is the hostname and the name of the Node object.
	Name string
	// Checkout is the repository's root. The node sees it at the same path.
	Checkout string

	// controlPlane is the name of the node that this one has joined, if any.
	controlPlane string
	// hasPeers is set once the cluster has another node.
	hasPeers atomic.Bool

	usesDRA atomic.Bool
	// deviceUUIDs maps the DRA driver's device names to UUIDs. It outlasts the ResourceSlice, which goes when the driver stops.
	deviceUUIDs sync.Map

	init    atomic.Pointer[os.Process]
	cluster cluster
}

// Start boots a node on which gpuhotplug is installed, set up and ready.
func Start(t testing.TB, f Flavour) *Node {
	t.Helper()
	n := Boot(t, f)
	if f.Chart {
		n.PrepareForChart()
		n.SetChart()
		n.AwaitDaemonPod()
	} else {
		n.Install()
		n.Setup()
		n.Exec("systemctl", "enable", "--now", Daemon)
	}
	n.AwaitReady()
	return n
}

// Boot boots a node without gpuhotplug, and removes it when the test ends. It skips the test if the machine cannot host a node.
func Boot(t testing.TB, f Flavour) *Node {
	t.Helper()
	f.Cgroup, f.Driver, f.GPUs = cmp.Or(f.Cgroup, "v2"), cmp.Or(f.Driver, "systemd"), cmp.Or(f.GPUs, 4)
	f.Runtime, f.OCI, f.Allocator = cmp.Or(f.Runtime, "containerd"), cmp.Or(f.OCI, "runc"), cmp.Or(f.Allocator, DevicePlugin)
	if !testenv.Wanted(f.Cgroup) {
		t.Skipf("TEST_CGROUPS leaves out %s", f.Cgroup)
	}
	testenv.NeedRoot(t)
	return newMachine(t, f).up(t)
}

// Join boots a worker of the same flavour, without gpuhotplug, and adds it to the node's cluster until the test ends.
// From then on, [Node.CreatePod] on either node pins the pod to that node.
func (n *Node) Join(t testing.TB) *Node {
	t.Helper()
	return n.JoinWith(t, n.Allocator)
}

// JoinWith is [Node.Join] for a worker with the given allocator.
func (n *Node) JoinWith(t testing.TB, allocator string) *Node {
	t.Helper()
	m := newMachine(t, n.Flavour)
	m.Allocator = allocator
	m.controlPlane = cmp.Or(n.controlPlane, n.Name)
	m.hasPeers.Store(true)
	n.hasPeers.Store(true)
	// This runs after the worker is down, so that its kubelet cannot register again.
	t.Cleanup(func() {
		if err := n.API(http.MethodDelete, "/api/v1/nodes/"+m.Name, nil, nil); err != nil && !errors.Is(err, ErrNotFound) {
			t.Errorf("remove the worker from the cluster: %v", err)
		}
	})
	return m.up(t)
}

func newMachine(t testing.TB, f Flavour) *machine {
	t.Helper()
	return &machine{Flavour: f, Name: "test-" + strings.ToLower(rand.Text()[:8]), Checkout: checkout(t)}
}

func (m *machine) up(t testing.TB) *Node {
	t.Helper()
	if out, err := m.script("check").CombinedOutput(); err != nil {
		testenv.Skip(t, "%s", strings.TrimSpace(string(out)))
	}
	m.removeAfter(t)
	n := &Node{machine: m, t: t}
	n.boot("up")
	n.connect()
	if m.Allocator == DRA {
		m.usesDRA.Store(true)
		n.awaitGPUs()
	}
	return n.For(t)
}

// For returns the same node for another test, such as a subtest. If that test fails, it prints the daemon's journal.
func (n *Node) For(t testing.TB) *Node {
	view, start := &Node{machine: n.machine, t: t}, time.Now()
	t.Cleanup(func() {
		if t.Failed() {
			lines := strings.Split(view.Journal(start), "\n")
			t.Logf("the end of the daemon's journal:\n%s", strings.Join(lines[max(0, len(lines)-60):], "\n"))
		}
	})
	return view
}

// Reboot kills every process of the node, and waits until it can run pods again.
func (n *Node) Reboot() {
	n.t.Helper()
	n.boot("reboot")
}

// Path returns where this process finds one of the node's files or sockets. The result is valid until the next reboot.
// An absolute symlink in the path would lead out of the node, so write with [Node.WriteFile].
func (n *Node) Path(path string) string {
	return fmt.Sprintf("/proc/%d/root%s", n.init.Load().Pid, path)
}

func (n *Node) boot(verb string) {
	n.t.Helper()
	if out, err := n.script(verb).CombinedOutput(); err != nil {
		n.t.Fatalf("node %s: %v\n%s", verb, err, out)
	}
	out, err := n.script("pid").Output()
	n.must(err)
	pid, err := strconv.Atoi(strings.TrimSpace(string(out)))
	n.must(err)
	init, err := os.FindProcess(pid)
	n.must(err)
	n.init.Store(init)
}

// removeAfter leaves the removal to a process that waits for a pipe to close.
// The pipe also closes when no clean-up runs: on Ctrl-C, a timeout or a panic.
func (m *machine) removeAfter(t testing.TB) {
	t.Helper()
	down := m.script("down")
	guard := exec.Command("sh", append([]string{"-c", `read -r _; exec "$@"`, "sh"}, down.Args...)...)
	guard.Env, guard.Stderr, guard.SysProcAttr = down.Env, os.Stderr, &syscall.SysProcAttr{Setsid: true}
	pipe, err := guard.StdinPipe()
	if err == nil {
		err = guard.Start()
	}
	if err != nil {
		t.Fatalf("start the node's clean-up: %v", err)
	}
	t.Cleanup(func() {
		if err := errors.Join(pipe.Close(), guard.Wait()); err != nil {
			t.Errorf("remove node %s: %v", m.Name, err)
		}
	})
}

func (m *machine) script(args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(m.Checkout, "test/node/node"), args...)
	cgroup := m.Cgroup
	if m.Hybrid {
		cgroup = "hybrid"
	}
	cmd.Env = append(os.Environ(),
		"NODE_NAME="+m.Name, "NODE_CGROUP="+cgroup, "NODE_DRIVER="+m.Driver, "NODE_GPUS="+strconv.Itoa(m.GPUs),
		"NODE_RUNTIME="+m.Runtime, "NODE_OCI="+m.OCI, "NODE_ALLOCATOR="+m.Allocator, "NODE_JOIN="+m.controlPlane)
	return cmd
}

func checkout(t testing.TB) string {
	t.Helper()
	dir, err := os.Getwd()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "test/node/node")); err == nil {
			return dir
		}
	}
	t.Fatal("the test does not run inside the checkout")
	return ""
}

func (n *Node) must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}
