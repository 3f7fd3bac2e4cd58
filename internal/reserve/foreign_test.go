package reserve

import (
	"net/http"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestAnotherNodesSlavePodIsNeitherSeenNorDeleted(t *testing.T) {
	c := newCluster(t)
	foreignPod := *manifest(spec, 1, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "gpu-8"}}, "pause", defaultOptions)
	foreignPod.Name = "theirs"
	c.pods[foreignPod.Name] = foreignPod
	c.intercept = func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path != slavesPath+"/theirs" {
			return false
		}
		if r.Method != http.MethodGet {
			t.Errorf("got a %s", r.Method)
		}
		testenv.Reply(w, foreignPod)
		return true
	}
	pool := c.start()
	if slaves, err := pool.Slaves(t.Context()); err != nil || len(slaves) > 0 {
		t.Errorf("listed %v, %v", slaves, err)
	}
	c.change(func() { c.emit("MODIFIED", foreignPod) })
	_, err := pool.CreateSlaves(t.Context(), spec, 1, 1) // this pod's event arrives after that of the foreign pod
	must(t, err)
	if slaves, err := pool.Slaves(t.Context()); err != nil || len(slaves) != 1 {
		t.Errorf("watched %v, %v", slaves, err)
	}
	c.change(func() { delete(c.pods, foreignPod.Name) }) // so that this node's kubelet does not list it
	mustRelease(t, pool, foreignPod.Name)
}
