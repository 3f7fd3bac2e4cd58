// Package dra reads and writes a node's objects for Dynamic Resource Allocation: the ResourceSlices of NVIDIA's driver,
// DeviceClasses, and the ResourceClaims of slave pods.
package dra

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// Node is the DRA state of the node that the daemon runs on.
type Node struct {
	cluster    *kube.Cluster
	kubeletDir string
	// needed is closed by startWatching.
	needed        chan struct{}
	startWatching func()

	slices       sliceCache
	claims       claimCache
	access       accessCache
	checkpointed async.Signal
	// savedUUIDs are from an earlier run of the daemon, and never change.
	savedUUIDs map[string]string
}

// NewNode returns the node whose kubelet has the root directory kubeletDir.
func NewNode(cluster *kube.Cluster, kubeletDir string) *Node {
	needed := make(chan struct{})
	return &Node{cluster: cluster, kubeletDir: kubeletDir, needed: needed, startWatching: sync.OnceFunc(func() { close(needed) })}
}

// Run watches the ResourceSlices and the slave pods' claims until ctx ends. It starts only when a slice or
// a claim is first asked for, so a node with the device plugin makes no request, and needs no permission for these objects.
func (n *Node) Run(ctx context.Context) {
	select {
	case <-ctx.Done():
		return
	case <-n.needed:
	}
	var watches sync.WaitGroup
	watches.Go(func() { kube.Follow(ctx, n.cluster, n.slices.collection()) })
	watches.Go(func() { kube.Follow(ctx, n.cluster, n.claims.collection()) })
	watches.Wait()
}

// DriverRuns reports whether NVIDIA's DRA driver listens for the kubelet. A driver that was killed leaves its socket behind.
func (n *Node) DriverRuns() bool {
	registry := filepath.Join(n.kubeletDir, "plugins_registry")
	entries, _ := os.ReadDir(registry) // if the directory is missing, no plugin has registered
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), kube.DRADriver) {
			continue
		}
		if conn, err := net.Dial("unix", filepath.Join(registry, entry.Name())); err == nil {
			conn.Close()
			return true
		}
	}
	return false
}

// DriverHasRun reports whether the driver was ever started on this node.
func (n *Node) DriverHasRun() bool {
	_, err := os.Stat(filepath.Join(n.kubeletDir, "plugins", kube.DRADriver))
	return err == nil
}

func path(segments ...string) string {
	return "/apis/" + kube.DRAGroup + "/v1" + kube.Path(segments...)
}

// explain adds the next step to the failure of a request for a DRA object.
func explain(operation string, err error) error {
	if kube.IsNotServed(err) {
		return api.Errorf(api.ErrUnsupported, "%s: the API server does not serve %s/v1: upgrade to Kubernetes 1.34 or later, or use NVIDIA's device plugin", operation, kube.DRAGroup)
	}
	failure := kube.Unexpected(err)
	return api.Errorf(api.AsError(failure).Kind, "%s: %w", operation, failure)
}
