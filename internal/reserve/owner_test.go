package reserve

import (
	"net/http"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestOnlyTheAPIServerCanSayThatTheOwnerIsGone(t *testing.T) {
	notFound := func(details map[string]string) func(*cluster) {
		return func(c *cluster) {
			c.serveNode = func(w http.ResponseWriter) {
				w.WriteHeader(http.StatusNotFound)
				testenv.Reply(w, map[string]any{"kind": "Status", "code": http.StatusNotFound, "details": details})
			}
		}
	}
	deleting := func(finalizer string) func(*cluster) {
		return func(c *cluster) { c.node.DeletionTimestamp, c.node.Finalizers = new(metav1.Now()), []string{finalizer} }
	}
	for name, test := range map[string]struct {
		edit        func(*cluster)
		gone, fails bool
	}{
		"unchanged":                   {edit: func(*cluster) {}},
		"drained before its deletion": {edit: deleting("karpenter.sh/termination")},
		"deleted":                     {edit: notFound(map[string]string{"kind": "nodes", "name": "gpu-7"}), gone: true},
		"deleted in the foreground":   {edit: deleting(metav1.FinalizerDeleteDependents), gone: true},
		"registered again":            {edit: func(c *cluster) { c.node.UID = "another" }, gone: true},
		"an unknown path":             {edit: notFound(nil), fails: true},
		"a proxy's 404":               {edit: func(c *cluster) { c.serveNode = func(w http.ResponseWriter) { w.WriteHeader(http.StatusNotFound) } }, fails: true},
		"a proxy's 200":               {edit: func(c *cluster) { c.serveNode = func(w http.ResponseWriter) { testenv.Reply(w, struct{}{}) } }, fails: true},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			pool := c.start()
			got, err := pool.CreateSlaves(t.Context(), spec, 1, 1)
			must(t, err)
			slaves, err := pool.CachedSlaves()
			must(t, err)
			c.change(func() { test.edit(c) })
			if gone, err := pool.OwnerGone(t.Context(), slaves[got[0].Slave]); gone != test.gone || (err != nil) != test.fails {
				t.Errorf("got %v, %v", gone, err)
			}
		})
	}
}
