package kubectlgpu

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

const (
	reconnectInterval = time.Second
	maxRefusals       = 5
)

// ourEvents selects the Events that the daemon has recorded for a pod.
func ourEvents(pod *corev1.Pod) selector {
	return selector{fields: fields.Set{"involvedObject.uid": kube.Describe(pod, "").UID, "source": "gpuhotplug"}.String()}
}

// events returns the daemon's Events for a pod, oldest first.
func (c *cluster) events(ctx context.Context, pod *corev1.Pod) ([]corev1.Event, error) {
	events, err := list[corev1.Event](ctx, c, collection{"events", pod.Namespace}, ourEvents(pod))
	// Timestamps have whole seconds. The daemon creates its Events in order and never updates one, so resource versions break ties.
	slices.SortFunc(events, func(a, b corev1.Event) int {
		byVersion, _ := resourceversion.CompareResourceVersion(a.ResourceVersion, b.ResourceVersion)
		return cmp.Or(a.LastTimestamp.Compare(b.LastTimestamp.Time), byVersion)
	})
	return events, err
}

// watchEvents delivers the daemon's Events for a pod until ctx ends. Each connection starts with all that exist,
// so an Event may arrive twice, but none is missed. denied reports a reconnection that the API server has refused.
func (c *cluster) watchEvents(ctx context.Context, pod *corev1.Pod) (_ <-chan corev1.Event, denied <-chan error, _ error) {
	from := collection{"events", pod.Namespace}
	open := func() (io.ReadCloser, error) {
		return ourEvents(pod).on(from.on(c.client.Get())).Param("watch", "true").Stream(ctx)
	}
	stream, err := open()
	if err != nil {
		return nil, nil, from.failure("watch", err)
	}
	events, refusals := make(chan corev1.Event), make(chan error, 1)
	go func() {
		for refused := 0; ; {
			if err == nil {
				forwardEvents(ctx, stream, events)
			}
			if !async.Sleep(ctx, reconnectInterval) {
				return
			}
			// An API server that has just started forbids everything for a moment.
			if stream, err = open(); !apierrors.IsForbidden(err) && !apierrors.IsUnauthorized(err) {
				refused = 0
			} else if refused++; refused == maxRefusals {
				refusals <- from.failure("watch", err)
				return
			}
		}
	}()
	return events, refusals, nil
}

func forwardEvents(ctx context.Context, stream io.ReadCloser, to chan<- corev1.Event) {
	defer stream.Close()
	for decoder := json.NewDecoder(stream); ; {
		var change struct {
			Type   watch.EventType `json:"type"`
			Object corev1.Event    `json:"object"`
		}
		if decoder.Decode(&change) != nil || change.Type == watch.Error {
			return
		}
		select {
		case to <- change.Object:
		case <-ctx.Done():
			return
		}
	}
}
