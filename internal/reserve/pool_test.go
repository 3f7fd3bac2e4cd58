package reserve

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func (c *cluster) wantPods(want int) {
	c.t.Helper()
	c.change(func() {
		if len(c.pods) != want {
			c.t.Errorf("there are %d slave pods, want %d", len(c.pods), want)
		}
	})
}

func TestEachSlavePodGetsTheOptionsInForce(t *testing.T) {
	c := newCluster(t)
	pool, options := c.start(), defaultOptions
	pool.options = func() Options { return options }
	for _, options.SchedulerName = range []string{"first", "second"} {
		got, err := pool.CreateSlaves(t.Context(), spec, 1, 1)
		must(t, err)
		c.change(func() {
			if name := c.pods[got[0].Slave].Spec.SchedulerName; name != options.SchedulerName {
				t.Errorf("the scheduler is %q, want %q", name, options.SchedulerName)
			}
		})
	}
}

func TestGPUsAreReservedAndReleased(t *testing.T) {
	c := newCluster(t)
	pool := c.start()
	got, err := pool.CreateSlaves(t.Context(), spec, 3, 2)
	must(t, err)
	c.wantPods(3)
	slaves, err := pool.Slaves(t.Context())
	must(t, err)
	for _, r := range got {
		if s := slaves[r.Slave]; !slices.Equal(r.DeviceIDs, []string{r.Slave + "/0", r.Slave + "/1"}) || s.Target != spec.Target || !s.Admitted {
			t.Errorf("got %+v of %+v", r, s)
		}
	}
	for range 2 {
		mustRelease(t, pool, got[0].Slave, got[1].Slave)
		c.wantPods(1)
		if slaves, err := pool.Slaves(t.Context()); err != nil || len(slaves) != 1 {
			t.Errorf("Slaves = %v, %v", slaves, err)
		}
	}
}

func TestACordonedNodeGetsNoSlavePod(t *testing.T) {
	c := newCluster(t)
	c.node.Spec.Unschedulable = true
	_, err := c.start().CreateSlaves(t.Context(), spec, 1, 1)
	testenv.WantError(t, err, api.ErrDenied, "kubectl uncordon gpu-7")
	c.wantPods(0)
}

func TestACordonAppliesFromTheNextRequest(t *testing.T) {
	c := newCluster(t)
	pool := c.start()
	pool.Prefetch(t.Context())
	c.change(func() { c.node.Spec.Unschedulable = true })
	pool.Prefetch(t.Context())
	_, err := pool.CreateSlaves(t.Context(), spec, 1, 1)
	testenv.WantError(t, err, api.ErrDenied, "cordoned")

	c.change(func() { c.node.Spec.Unschedulable = false })
	_, err = pool.CreateSlaves(t.Context(), spec, 1, 1)
	must(t, err)
}

func TestAClusterWithoutTheSleepActionGetsAPodWithoutIt(t *testing.T) {
	c := newCluster(t)
	c.admit = func(pod *corev1.Pod) error {
		if pod.Spec.Containers[0].Lifecycle != nil {
			return errors.New("spec.containers[0].lifecycle.preStop: Required value: must specify a handler type")
		}
		return admitted(pod)
	}
	_, err := c.start().CreateSlaves(t.Context(), spec, 2, 1)
	must(t, err)
	c.wantPods(2)
}

func TestAFailedCreateNamesEveryPodThatMayExist(t *testing.T) {
	for name, test := range map[string]struct {
		second func(*corev1.Pod) error
		kind   api.Kind
		text   string
	}{
		"refused by a policy": {func(*corev1.Pod) error { return errors.New("a webhook objects") }, api.ErrDenied, "a webhook objects"},
		"failed at admission": {func(pod *corev1.Pod) error {
			pod.Status = corev1.PodStatus{Phase: corev1.PodFailed, Reason: "UnexpectedAdmissionError", Message: "no healthy devices"}
			return admitted(pod)
		}, api.ErrUnavailable, "no healthy devices"},
		"unschedulable": {func(pod *corev1.Pod) error {
			pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Reason: corev1.PodReasonUnschedulable, Message: "1 Insufficient nvidia.com/gpu. preemption: no"}}
			return nil
		}, api.ErrInsufficient, "another pod (1 Insufficient nvidia.com/gpu.)"},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			c.admit = func(pod *corev1.Pod) error {
				c.admit = test.second
				return admitted(pod)
			}
			pool := c.start()
			got, err := pool.CreateSlaves(t.Context(), spec, 2, 1)
			testenv.WantError(t, err, test.kind, test.text)
			mustRelease(t, pool, got[0].Slave, got[1].Slave)
			c.wantPods(0)
		})
	}
}

func TestCreateSlavesReturnsWhenItsContextEndsDuringACreate(t *testing.T) {
	c := newCluster(t)
	ctx, cancel := context.WithCancel(t.Context())
	returned := make(chan struct{})
	c.intercept = func(_ http.ResponseWriter, r *http.Request) bool {
		if r.Method == http.MethodPost {
			cancel()
			<-returned
		}
		return r.Method == http.MethodPost // the client may have gone before it sent the whole pod
	}
	got, err := c.start().CreateSlaves(ctx, spec, 1, 1)
	close(returned)
	if !errors.Is(err, context.Canceled) || len(got) != 1 || got[0].Slave == "" {
		t.Errorf("got %v, %v, want the name of the pod that may exist, and the cancellation", got, err)
	}
}

func TestCreateSlavesDoesNotWaitForAPrefetchAfterItsContextEnds(t *testing.T) {
	pool := newCluster(t).start()
	pool.options = func() Options {
		return Options{Image: func(context.Context) (string, error) { <-t.Context().Done(); return "", t.Context().Err() }}
	}
	ctx, cancel := context.WithCancel(t.Context())
	pool.Prefetch(ctx)
	cancel()
	_, err := pool.CreateSlaves(ctx, spec, 1, 1)
	testenv.WantError(t, err, api.ErrUnavailable, "did not answer in time")
}

func TestEveryReasonAgainstASlavePodIsReported(t *testing.T) {
	c := newCluster(t)
	c.node.Spec.Unschedulable, c.node.Labels = true, map[string]string{"nvidia.com/mps.capable": "true"}
	err := c.start().DryRun(t.Context(), spec, 1)
	testenv.WantError(t, err, api.ErrDenied, "cordoned")
	testenv.WantError(t, err, api.ErrUnsupported, "MPS")
}
