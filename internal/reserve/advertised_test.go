package reserve

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestANodeThatAdvertisesNoGPUsYetIsUnavailable(t *testing.T) {
	c := newCluster(t)
	c.advertise(0)
	pool := c.start()
	_, err := pool.CreateSlaves(t.Context(), spec, 1, 1)
	testenv.WantError(t, err, api.ErrUnavailable, "advertises 0 nvidia.com/gpu")
	testenv.WantError(t, pool.DryRun(t.Context(), spec, 1), api.ErrUnavailable, "advertises 0 nvidia.com/gpu")
	c.wantPods(0)
}

func TestARefusalByASchedulerWithAnOutdatedNodeIsUnavailable(t *testing.T) {
	for name, test := range map[string]struct {
		before, after int64
		kind          api.Kind
	}{
		"the kubelet restarts meanwhile":  {gpusOfNode, 0, api.ErrUnavailable},
		"the Node catches up meanwhile":   {1, gpusOfNode, api.ErrUnavailable},
		"the Node was right all the time": {gpusOfNode, gpusOfNode, api.ErrInsufficient},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			c.advertise(test.before)
			c.admit = func(pod *corev1.Pod) error {
				c.advertise(test.after)
				pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Reason: corev1.PodReasonUnschedulable, Message: "1 Insufficient nvidia.com/gpu."}}
				return nil
			}
			_, err := c.start().CreateSlaves(t.Context(), spec, 1, 1)
			testenv.WantError(t, err, test.kind, "the scheduler")
		})
	}
}
