package reserve

import (
	"net/http"
	"path"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func mustRelease(t *testing.T, pool *Pool, names ...string) {
	t.Helper()
	if released, err := pool.Release(t.Context(), names); err != nil || !slices.Equal(released, names) {
		t.Fatalf("released %v of %v: %v", released, names, err)
	}
}

func TestEachSlavePodIsReleasedIndependently(t *testing.T) {
	c := newCluster(t)
	pool := c.start()
	got, err := pool.CreateSlaves(t.Context(), spec, 3, 1)
	must(t, err)
	finalized, refused, plain := got[0].Slave, got[1].Slave, got[2].Slave
	c.change(func() {
		c.intercept = func(w http.ResponseWriter, r *http.Request) bool {
			switch name := path.Base(r.URL.Path); {
			case name == refused:
				testenv.Refuse(w, http.StatusBadRequest, "a webhook objects", "")
			case name == finalized && r.Method == http.MethodDelete:
				c.update(name, func(pod *corev1.Pod) { evict(pod, 0, time.Now()) })
			default:
				return false
			}
			return true
		}
	})
	released, err := pool.Release(t.Context(), []string{finalized, refused, plain})
	testenv.WantError(t, err, api.ErrUnavailable, finalized+" is deleted but still listed")
	testenv.WantError(t, err, api.ErrDenied, "a webhook objects")
	if !slices.Equal(released, []string{plain}) {
		t.Errorf("released %v, want only %s", released, plain)
	}

	// The kubelet stops the pod and frees its GPU, while the finalizer keeps the object.
	c.change(func() { c.update(finalized, func(pod *corev1.Pod) { pod.Status.Phase = corev1.PodSucceeded }) })
	mustRelease(t, pool, finalized)
	if slaves, err := pool.CachedSlaves(); err != nil || len(slaves) != 1 || slaves[refused].Name == "" {
		t.Errorf("the cache has %v, %v, want only %s", slaves, err, refused)
	}
	c.wantPods(2)
}

func TestAReleaseDoesNotTrustA404ThatIsNotAboutThePod(t *testing.T) {
	for name, answer := range map[string]http.HandlerFunc{
		"a proxy":         http.NotFound,
		"an unknown path": func(w http.ResponseWriter, _ *http.Request) { testenv.Refuse(w, http.StatusNotFound, "no", "") },
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			c.intercept = func(w http.ResponseWriter, r *http.Request) bool { answer(w, r); return true }
			released, err := c.start().Release(t.Context(), []string{"slave"})
			testenv.WantError(t, err, api.ErrUnavailable, "does not answer")
			if len(released) > 0 {
				t.Errorf("released %v", released)
			}
		})
	}
}

func TestAnEmptyNameDoesNotDeleteTheCollection(t *testing.T) {
	c := newCluster(t)
	c.intercept = func(_ http.ResponseWriter, r *http.Request) bool { return r.Method == http.MethodDelete }
	if _, err := c.start().Release(t.Context(), []string{""}); err == nil {
		t.Error("the delete was sent")
	}
}
