package kube

import (
	"context"
	"log/slog"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const eventQueue = 256

// Recorder writes events to the log at once, and as Kubernetes Events on the target's pod when it can.
type Recorder struct {
	cluster *Cluster
	log     *slog.Logger
	queue   chan target.Event
}

// NewRecorder returns a recorder, which posts nothing until it is [Recorder.Run].
func NewRecorder(cluster *Cluster, log *slog.Logger) *Recorder {
	return &Recorder{cluster: cluster, log: log, queue: make(chan target.Event, eventQueue)}
}

// Record never blocks.
func (r *Recorder) Record(e target.Event) {
	level := slog.LevelInfo
	if e.Warning {
		level = slog.LevelWarn
	}
	r.log.Log(context.Background(), level, "event", "reason", e.Reason, "target", e.Target.String(), "message", e.Message)
	select {
	case r.queue <- e:
	default:
		r.log.Warn("too many events wait for the API server: this one is in the log only", "reason", e.Reason)
	}
}

// Run posts events until ctx ends.
func (r *Recorder) Run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case e := <-r.queue:
			if err := r.post(ctx, e); err != nil {
				r.log.Warn("an event is in the log only", "reason", e.Reason, "error", err)
			}
		}
	}
}

func (r *Recorder) post(ctx context.Context, e target.Event) error {
	client, node, err := r.cluster.Connect(ctx)
	if err != nil {
		return err
	}
	t, now := e.Target, metav1.Now()
	event := corev1.Event{
		ObjectMeta: metav1.ObjectMeta{GenerateName: agent + "-"},
		InvolvedObject: corev1.ObjectReference{
			APIVersion: "v1", Kind: "Pod", Namespace: t.Namespace, Name: t.Pod, UID: types.UID(t.PodUID),
			FieldPath: "spec.containers{" + t.Container + "}",
		},
		Type: corev1.EventTypeNormal, Reason: e.Reason, Message: e.Message,
		Source:         corev1.EventSource{Component: agent, Host: node},
		FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}
	if e.Warning {
		event.Type = corev1.EventTypeWarning
	}
	return client.Create(ctx, Path("api", "v1", "namespaces", t.Namespace, "events"), event, nil)
}
