//go:build bench

package fleet

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/tools/cache"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// fleet is a control plane and its nodes. Between measurements, each node has one notebook with one hot-plugged GPU.
type fleet struct {
	*controlPlane
	settings
	config *config.Live
	log    *slog.Logger
	nodes  []*node
	// kubelets has the *fakeKubelet of each node's name.
	kubelets sync.Map
}

func newFleet(t *testing.T, s settings) *fleet {
	f := &fleet{controlPlane: startControlPlane(t, s.out), settings: s}
	file := filepath.Join(f.dir, "config.toml")
	testenv.Must(t, os.WriteFile(file, fmt.Appendf(nil, "[self_service]\nnamespace_selector = %q\n", teamLabel), 0o600))
	cfg, err := config.Load([]string{"--config", file}, io.Discard)
	testenv.Must(t, err)
	log, err := os.Create(filepath.Join(s.out, "daemons.log"))
	testenv.Must(t, err)
	t.Cleanup(func() { log.Close() })
	f.config, f.log = config.NewLive(cfg), slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelWarn}))

	f.setUpCluster(nodeName(0))
	f.createTeams()
	go f.feedKubelets(t.Context())
	return f
}

// feedKubelets tells the kubelets of their pods, from one watch for all of them.
func (f *fleet) feedKubelets(ctx context.Context) {
	tell := func(object any, change func(*fakeKubelet, *corev1.Pod)) {
		if missed, ok := object.(cache.DeletedFinalStateUnknown); ok {
			object = missed.Obj
		}
		pod := object.(*corev1.Pod)
		if kubelet, ok := f.kubelets.Load(pod.Spec.NodeName); ok {
			change(kubelet.(*fakeKubelet), pod)
		}
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(f.core, "pods", "", fields.OneTermNotEqualSelector("spec.nodeName", "")),
		ObjectType:    &corev1.Pod{},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(pod any) { tell(pod, (*fakeKubelet).admit) },
			DeleteFunc: func(pod any) { tell(pod, (*fakeKubelet).remove) },
		},
	})
	informer.RunWithContext(ctx)
}

// grow adds nodes until there are size of them.
func (f *fleet) grow(size int) {
	started, first := time.Now(), len(f.nodes)
	for number := first; number < size; number++ {
		n := bootNode(f.t, f.dir, number)
		f.kubelets.Store(n.name, n.kubelet)
		f.nodes = append(f.nodes, n)
	}
	added := f.nodes[first:]
	f.t.Cleanup(func() {
		for _, n := range added {
			if n.daemon != nil {
				testenv.Must(f.t, n.daemon.stop())
			}
		}
	})
	forEach(f.t, added, workers, func(ctx context.Context, n *node) error {
		if err := f.admin.Create(ctx, "/api/v1/nodes", n.object(), nil); err != nil {
			return err
		}
		if err := f.createIdentity(ctx, n); err != nil {
			return err
		}
		return f.createPod(ctx, n, n.notebook(), 0)
	})
	forEach(f.t, added, workers, func(ctx context.Context, n *node) error {
		if err := f.writeCredential(ctx, n); err != nil {
			return err
		}
		if err := f.startAndSync(ctx, n); err != nil {
			return err
		}
		return f.scale(ctx, n, 1)
	})
	f.checkSteadyState()
	f.t.Logf("grew to %d nodes in %v", size, time.Since(started).Round(time.Second))
}

func (f *fleet) startAndSync(ctx context.Context, n *node) (err error) {
	if n.daemon, err = startDaemon(n, f.config, f.log.With("node", n.name)); err != nil {
		return err
	}
	return poll(ctx, 100*time.Millisecond, func() error { return n.daemon.checkSynced(ctx) })
}

// checkSteadyState waits until the cluster itself shows one hot-plugged GPU on each node, and nothing more.
func (f *fleet) checkSteadyState() {
	await(f.t, "each node is ready and has one GPU attached", func() error {
		var nodes corev1.NodeList
		var slaves corev1.PodList
		if err := f.core.Get().Resource("nodes").Do(f.t.Context()).Into(&nodes); err != nil {
			return err
		}
		if err := f.core.Get().Namespace(kube.SlaveNamespace).Resource("pods").Do(f.t.Context()).Into(&slaves); err != nil {
			return err
		}
		running := map[string]int{}
		for _, pod := range slaves.Items {
			if pod.Status.Phase != corev1.PodRunning {
				return fmt.Errorf("slave pod %s is %s", pod.Name, pod.Status.Phase)
			}
			running[pod.Spec.NodeName]++
		}
		for _, n := range nodes.Items {
			if len(n.Spec.Taints) > 0 || running[n.Name] != 1 {
				return fmt.Errorf("node %s has %d slave pods and the taints %v", n.Name, running[n.Name], n.Spec.Taints)
			}
		}
		return f.checkObjects()
	})
}

// checkObjects fails unless each node has one GPUAttachment, and the quotas count them all.
func (f *fleet) checkObjects() error {
	var objects gpuattachment.List
	var quotas corev1.ResourceQuotaList
	if err := errors.Join(f.admin.Get(f.t.Context(), gpuattachment.Path(""), &objects), f.admin.Get(f.t.Context(), "/api/v1/resourcequotas", &quotas)); err != nil {
		return err
	}
	attached, counted := map[string]bool{}, 0
	for _, object := range objects.Items {
		if object.Status.State == api.StateAttached {
			attached[object.Spec.NodeName] = true
		}
	}
	for _, quota := range quotas.Items {
		used := quota.Status.Used[gpuattachment.QuotaKey]
		counted += int(used.Value())
	}
	if want := len(f.nodes); len(objects.Items) != want || len(attached) != want || counted != want {
		return fmt.Errorf("of %d GPUAttachments, the quotas count %d, and %d nodes have one that is attached", len(objects.Items), counted, len(attached))
	}
	return nil
}
