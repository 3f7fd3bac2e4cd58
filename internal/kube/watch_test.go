package kube_test

import (
	"errors"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

func TestHowAWatchEnds(t *testing.T) {
	const event = `{"type":"ADDED","object":{"metadata":{"name":"p"}}}` + "\n"
	for rest, want := range map[string]error{
		"":                                       nil,
		`{"type":`:                               api.ErrUnavailable,
		`{"type":"MODIFIED","object":7}` + event: api.ErrUnavailable,
		`{"type":"ERROR","object":{"kind":"Status","code":410}}` + event: api.ErrUnavailable,
	} {
		c := newCluster(t)
		c.Handle("/pods", answer(200, event+rest))
		var got []string
		err := kube.Watch(t.Context(), c.client(t), "/pods", func(kind watch.EventType, pod *corev1.Pod) { got = append(got, string(kind), pod.Name) })
		if !errors.Is(err, want) || !slices.Equal(got, []string{"ADDED", "p"}) {
			t.Errorf("ending in %q: got %v, %v", rest, got, err)
		}
	}
}
