//go:build bench

package fleet

import (
	"context"
	"crypto/rand"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// node is a simulated machine. Everything but its daemon survives a restart of that daemon.
type node struct {
	name, dir, bootID string
	booted            time.Time
	// team is the namespace of the node's pods.
	team string
	// identity has the paths of the objects that make up the node's identity, by kind.
	identity map[string]string
	driver   fakeDriver
	kubelet  *fakeKubelet
	kernel   fakeKernel
	daemon   *daemon
}

func nodeName(number int) string { return fmt.Sprintf("gpu-%04d", number) }

func bootNode(t *testing.T, parent string, number int) *node {
	n := &node{name: nodeName(number), bootID: rand.Text(), booted: time.Now(), team: teamName(number % teams), driver: newFakeDriver(number)}
	n.dir = filepath.Join(parent, n.name)
	n.kubelet = &fakeKubelet{devices: n.driver.uuids(), pods: map[types.UID]admittedPod{}}
	server := grpc.NewServer()
	podresources.RegisterPodResourcesListerServer(server, n.kubelet)
	testenv.Serve(t, server, filepath.Join(n.dir, "pod-resources", "kubelet.sock"))
	return n
}

func (n *node) kubeconfig() string { return filepath.Join(n.dir, "kubeconfig") }

// object returns the Node as a kubelet would register it.
func (n *node) object() *corev1.Node {
	capacity := corev1.ResourceList{
		corev1.ResourceCPU: resource.MustParse("96"), corev1.ResourceMemory: resource.MustParse("1Ti"), corev1.ResourcePods: resource.MustParse("110"),
		reserve.Resource: count(gpusPerNode),
	}
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: n.name, Labels: map[string]string{corev1.LabelHostname: n.name, corev1.LabelOSStable: "linux"}},
		Status:     corev1.NodeStatus{Capacity: capacity, Allocatable: capacity, NodeInfo: corev1.NodeSystemInfo{BootID: n.bootID}},
	}
}

func count(n int) resource.Quantity { return *resource.NewQuantity(int64(n), resource.DecimalSI) }

// awaitAttached waits until the node's ledger has a number of attachments, and all are in the phase attached.
func (n *node) awaitAttached(ctx context.Context, want int) error {
	for timeout := time.After(patience); ; {
		changed := n.daemon.ledger.Changed()
		all := n.daemon.ledger.View().Attachments
		if len(all) == want && len(all.In(ledger.Attached)) == want {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		case <-timeout:
			return fmt.Errorf("%d GPUs should be attached, but the ledger has %v: see daemons.log", want, all)
		}
	}
}
