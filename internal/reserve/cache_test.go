package reserve

import (
	"net/http"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// await returns the result of Slaves once done accepts it. It is woken only by Changed.
func await(t *testing.T, pool *Pool, done func(map[string]Slave, error) bool) (map[string]Slave, error) {
	for {
		changed := pool.Changed()
		if slaves, err := pool.Slaves(t.Context()); done(slaves, err) {
			return slaves, err
		}
		<-changed
	}
}

func TestALostWatchIsAnErrorUntilItHasCaughtUp(t *testing.T) {
	c := newCluster(t)
	pool := c.start()
	reserved, err := pool.CreateSlaves(t.Context(), spec, 2, 1)
	must(t, err)
	evicted, lost := reserved[0].Slave, reserved[1].Slave
	c.change(func() {
		pod := c.pods[evicted]
		evict(&pod, 60, pod.Status.StartTime.AddDate(1, 0, 0))
		c.pods[evicted] = pod
		c.emit("BOOKMARK", corev1.Pod{})
		c.emit("MODIFIED", pod)
	})
	before, _ := await(t, pool, func(slaves map[string]Slave, _ error) bool { return !slaves[evicted].Evicted.IsZero() })
	if len(before) != 2 {
		t.Errorf("the slave pods are %v", before)
	}

	c.change(func() { close(c.endWatches) })
	_, err = await(t, pool, func(_ map[string]Slave, err error) bool { return err != nil })
	testenv.WantError(t, err, api.ErrUnavailable, "")

	c.change(func() {
		c.emit("DELETED", c.pods[lost])
		delete(c.pods, lost)
		c.endWatches = make(chan struct{})
	})
	after, _ := await(t, pool, func(slaves map[string]Slave, err error) bool { return err == nil && slaves[lost].Name == "" })
	if len(after) != 1 || after[evicted] != before[evicted] {
		t.Errorf("the slave pods are %v, want only %v", after, before[evicted])
	}
}

func TestAnAnswerThatIsNoListDoesNotMeanThatThereAreNoPods(t *testing.T) {
	c := newCluster(t)
	c.intercept = func(w http.ResponseWriter, _ *http.Request) bool { testenv.Reply(w, struct{}{}); return true }
	_, err := c.start().Slaves(t.Context())
	testenv.WantError(t, err, api.ErrUnavailable, "something else")
}

func TestCachedSlavesDoesNotWaitForTheFirstList(t *testing.T) {
	_, err := NewPool(nil, &Kubelet{}, nil).CachedSlaves()
	testenv.WantError(t, err, api.ErrUnavailable, "has not listed")
}
