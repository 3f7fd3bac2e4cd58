package reserve

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func evict(pod *corev1.Pod, grace int64, until time.Time) {
	pod.DeletionGracePeriodSeconds, pod.DeletionTimestamp = &grace, &metav1.Time{Time: until}
}

func TestAnEvictedPodsDeadlineIsTheEarlierOfTwoClocks(t *testing.T) {
	now := time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)
	for name, test := range map[string]struct {
		grace int64
		until time.Time
		want  Slave
	}{
		"seen late":        {60, now.Add(time.Second), Slave{Evicted: now, Deadline: now.Add(time.Second)}},
		"a clock ahead":    {60, now.Add(time.Hour), Slave{Evicted: now, Deadline: now.Add(time.Minute)}},
		"deleted by force": {0, now, Slave{Ended: "it was deleted"}},
	} {
		var pod corev1.Pod
		evict(&pod, test.grace, test.until)
		first := describe(&pod, Slave{}, now)
		if later := describe(&pod, first, now.Add(time.Second)); first != test.want || later != test.want {
			t.Errorf("%s: got %+v and then %+v", name, first, later)
		}
	}
}

func TestABoundPodIsNotUnschedulable(t *testing.T) {
	var pod corev1.Pod
	pod.Spec.NodeName = "gpu-7"
	pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Reason: corev1.PodReasonUnschedulable, Message: "stale"}}
	if got := describe(&pod, Slave{}, time.Now()); got != (Slave{}) {
		t.Errorf("got %+v", got)
	}
}
