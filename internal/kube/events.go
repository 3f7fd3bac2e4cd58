package kube

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"maps"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const (
	eventQueue = 256
	// eventAge is how long an event waits for the API server, which by default keeps one no longer itself.
	eventAge = time.Hour
	// repeatAfter spares the API server the same warning from a controller that retries.
	repeatAfter = 5 * time.Minute
	// lastPosts is how long the events that are left can hold up a stop.
	lastPosts = time.Second

	firstEventRetry = 100 * time.Millisecond
	lastEventRetry  = 5 * time.Second
)

// Recorder writes events to the log at once, and as Kubernetes Events on the target's pod when it can.
type Recorder struct {
	cluster *Cluster
	log     *slog.Logger
	queue   chan occurrence

	mu sync.Mutex
	// latest has each target's last event, while that is a recent warning.
	latest map[target.Target]occurrence
}

type occurrence struct {
	target.Event
	at time.Time
}

// NewRecorder returns a recorder, which posts nothing until it is [Recorder.Run].
func NewRecorder(cluster *Cluster, log *slog.Logger) *Recorder {
	return &Recorder{cluster: cluster, log: log, queue: make(chan occurrence, eventQueue), latest: map[target.Target]occurrence{}}
}

// Record never blocks.
func (r *Recorder) Record(e target.Event) {
	level := slog.LevelInfo
	if e.Warning {
		level = slog.LevelWarn
	}
	r.log.Log(context.Background(), level, "event", "reason", e.Reason, "target", e.Target.String(), "message", e.Message)
	o := occurrence{e, time.Now()}
	if r.repeats(o) {
		return
	}
	select {
	case r.queue <- o:
	default:
		r.log.Warn("too many events wait for the API server: this one is in the log only", "reason", e.Reason)
	}
}

// repeats reports whether o is the warning that its target has just had.
func (r *Recorder) repeats(o occurrence) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.latest, func(_ target.Target, old occurrence) bool { return o.at.Sub(old.at) > repeatAfter })
	if old, ok := r.latest[o.Target]; ok && old.Event == o.Event {
		return true
	}
	if delete(r.latest, o.Target); o.Warning {
		r.latest[o.Target] = o
	}
	return false
}

// Run posts events in their order until ctx ends, and then those that are left if that is quick.
func (r *Recorder) Run(ctx context.Context) {
	posting, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(lastPosts, cancel) })()
	for posting.Err() == nil && (ctx.Err() == nil || len(r.queue) > 0) {
		select {
		case <-ctx.Done():
		case o := <-r.queue:
			if err := r.deliver(posting, o); err != nil {
				r.log.Warn("an event is in the log only", "reason", o.Reason, "error", err)
			}
		}
	}
}

// deliver waits out an API server that is down. All tries use one name, so that the event appears once.
func (r *Recorder) deliver(ctx context.Context, o occurrence) error {
	name := agent + "-" + strings.ToLower(rand.Text()[:16])
	for pause := firstEventRetry; ; pause = min(2*pause, lastEventRetry) {
		err := r.post(ctx, name, o)
		if apierrors.IsAlreadyExists(err) {
			return nil
		}
		// An error of the server's that concerns this event alone must not hold up the others.
		if !errors.Is(err, api.ErrUnavailable) || apierrors.IsInternalError(err) && pause == lastEventRetry || time.Since(o.at) > eventAge {
			return err
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(pause):
		}
	}
}

func (r *Recorder) post(ctx context.Context, name string, o occurrence) error {
	client, node, err := r.cluster.Connect(ctx)
	if err != nil {
		return err
	}
	t, at := o.Target, metav1.NewTime(o.at)
	event := corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: name},
		InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: t.Namespace, Name: t.Pod, UID: types.UID(t.PodUID)},
		Type:           corev1.EventTypeNormal, Reason: o.Reason, Message: o.Message,
		Source:         corev1.EventSource{Component: agent, Host: node},
		FirstTimestamp: at, LastTimestamp: at, Count: 1,
	}
	if t.Container != "" {
		event.InvolvedObject.FieldPath = "spec.containers{" + t.Container + "}"
	}
	if o.Warning {
		event.Type = corev1.EventTypeWarning
	}
	return client.Create(ctx, Path("api", "v1", "namespaces", t.Namespace, "events"), event, nil)
}
