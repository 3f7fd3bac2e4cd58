package accessaudit

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/cri"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func gpu(minor int) device.GPU {
	return device.GPU{GPU: api.GPU{UUID: fmt.Sprint("GPU-", minor), Index: minor, Minor: minor}, Files: []device.File{gpuDevice(minor)}}
}

func gpuDevice(minor int) device.File {
	return device.File{Number: device.Number{Major: gpuMajor, Minor: uint32(minor)}}
}

func targetIn(pod string) target.Target {
	return target.Target{Namespace: "ml", Pod: pod, PodUID: "uid", Container: "main"}
}

// fakePod has one container, whose ID is the pod's name. The container holds every GPU that it can open.
type fakePod struct {
	opens []device.File
	pod   corev1.Pod
	err   error
}

// fakeNode implements every dependency of an Auditor, and counts the calls to them.
type fakeNode struct {
	pods        map[string]*fakePod
	allocations reserve.Allocations
	slaves      map[string]reserve.Slave
	state       ledger.State
	// claimed has the number of GPUs in each claim. claimErr keeps the claims from being read.
	claimed  map[string]int
	claimErr error
	// onAllocations runs when the kubelet's allocations are read.
	onAllocations func()
	calls         atomic.Int32
	podFetches    atomic.Int32
}

func (n *fakeNode) auditor() *Auditor {
	return New(Parts{Log: slog.New(slog.DiscardHandler), Ledger: ledger.New(n.state, nil), Cluster: n, Runtime: n, Pool: n, Driver: n, Host: n})
}

func (n *fakeNode) call(id string) *fakePod {
	n.calls.Add(1)
	return n.pods[id]
}

func (n *fakeNode) Containers(context.Context) (map[string]target.Target, error) {
	n.call("")
	running := map[string]target.Target{}
	for name := range n.pods {
		running[name] = targetIn(name)
	}
	return running, nil
}

func (n *fakeNode) Running(_ context.Context, t target.Target) (cri.Container, bool, error) {
	err := n.call(t.Pod).err
	return cri.Container{ID: t.Pod}, err == nil, err
}

func (n *fakeNode) PodObject(_ context.Context, _, name string) (*corev1.Pod, error) {
	n.podFetches.Add(1)
	return &n.call(name).pod, nil
}

func (n *fakeNode) Allocations(context.Context) (reserve.Allocations, error) {
	if n.call(""); n.onAllocations != nil {
		n.onAllocations()
	}
	return n.allocations, nil
}

func (n *fakeNode) CountClaimed(_ context.Context, _ *corev1.Pod, c corev1.Container) (count int, _ error) {
	if n.claimErr != nil {
		return 0, n.claimErr
	}
	for _, claim := range c.Resources.Claims {
		count += n.claimed[claim.Name]
	}
	return count, nil
}

func (n *fakeNode) Computing([]string) (map[string][]int, error) {
	n.call("")
	return nil, nil
}

func (n *fakeNode) Allowed(ref container.Ref, nodes []device.File) (allowed []bool, err error) {
	opens := n.call(ref.ID).opens
	for _, node := range nodes {
		allowed = append(allowed, slices.Contains(opens, node))
	}
	return allowed, nil
}

func (n *fakeNode) Users(ref container.Ref, gpus []container.GPUQuery) (users []api.Process, err error) {
	n.call(ref.ID)
	for _, gpu := range gpus {
		users = append(users, api.Process{PID: 7, Command: "python", GPU: gpu.UUID})
	}
	return users, nil
}

func (n *fakeNode) Slaves(context.Context) (map[string]reserve.Slave, error) { return n.slaves, nil }
func (*fakeNode) Getenv(context.Context, string, string) string              { return "" }
func (*fakeNode) Locate(id string, _ int) (container.Ref, error)             { return container.Ref{ID: id}, nil }
