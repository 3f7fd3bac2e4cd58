package kube

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"maps"
	"math"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const (
	eventQueueSize = 256
	// maxEventAge is how long an event waits for the API server, which by default keeps Events for no longer than that.
	maxEventAge = time.Hour
	// repeatAfter is how long an identical warning is suppressed, so that a controller that retries does not flood the API server.
	repeatAfter = 5 * time.Minute
	// flushTimeout is how long the events that are still queued can delay shutdown.
	flushTimeout = time.Second
	// maxInternalErrors is how many times an event is posted while the API server answers with an internal error.
	maxInternalErrors = 7
)

// Recorder logs events immediately, and posts them in the background as Kubernetes Events on the target's pod.
type Recorder struct {
	cluster *Cluster
	log     *slog.Logger
	queue   chan timedEvent

	mu sync.Mutex
	// lastWarning holds each target's last event, if that event is a recent warning.
	lastWarning map[target.Target]timedEvent
}

type timedEvent struct {
	target.Event
	at time.Time
}

// NewRecorder returns a recorder, which posts nothing until [Recorder.Run] is called.
func NewRecorder(cluster *Cluster, log *slog.Logger) *Recorder {
	return &Recorder{cluster: cluster, log: log, queue: make(chan timedEvent, eventQueueSize), lastWarning: map[target.Target]timedEvent{}}
}

// Record logs an event and queues it for posting. It never blocks.
func (r *Recorder) Record(e target.Event) {
	level := slog.LevelInfo
	if e.Warning {
		level = slog.LevelWarn
	}
	r.log.Log(context.Background(), level, "event", "reason", e.Reason, "target", e.Target.String(), "message", e.Message)
	timed := timedEvent{e, time.Now()}
	if r.isRepeat(timed) {
		return
	}
	select {
	case r.queue <- timed:
	default:
		r.log.Warn("too many events are waiting for the API server, so this event is in the log only", "reason", e.Reason)
	}
}

// isRepeat reports whether timed is the same warning as its target's previous event.
func (r *Recorder) isRepeat(timed timedEvent) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.lastWarning, func(_ target.Target, old timedEvent) bool { return timed.at.Sub(old.at) > repeatAfter })
	if old, ok := r.lastWarning[timed.Target]; ok && old.Event == timed.Event {
		return true
	}
	if delete(r.lastWarning, timed.Target); timed.Warning {
		r.lastWarning[timed.Target] = timed
	}
	return false
}

// Run posts events in order until ctx ends. It then spends up to flushTimeout on those that are still queued.
func (r *Recorder) Run(ctx context.Context) {
	posting, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(flushTimeout, cancel) })()
	for posting.Err() == nil && (ctx.Err() == nil || len(r.queue) > 0) {
		select {
		case <-ctx.Done():
		case timed := <-r.queue:
			if err := r.deliver(posting, timed); err != nil {
				r.log.Warn("an event could not be posted, and is in the log only", "reason", timed.Reason, "error", err)
			}
		}
	}
}

// deliver retries while the API server is unavailable. Every attempt uses the same name, so the Event is created only once.
func (r *Recorder) deliver(ctx context.Context, timed timedEvent) error {
	name := agent + "-" + strings.ToLower(rand.Text()[:16])
	backoff := wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 5 * time.Second, Steps: math.MaxInt}
	for internalErrors := 0; ; {
		err := r.post(ctx, name, timed)
		if apierrors.IsAlreadyExists(err) {
			return nil
		}
		// An internal error may concern this event alone, and must not hold up the rest of the queue for long.
		if apierrors.IsInternalError(err) {
			internalErrors++
		}
		if !errors.Is(err, api.ErrUnavailable) || internalErrors == maxInternalErrors || time.Since(timed.at) > maxEventAge {
			return err
		}
		if requested, _ := retryAfter(err); !async.Sleep(ctx, requested+backoff.Step()) {
			return err
		}
	}
}

func (r *Recorder) post(ctx context.Context, name string, timed timedEvent) error {
	client, node, err := r.cluster.Connect(ctx)
	if err != nil {
		return err
	}
	t, at := timed.Target, metav1.NewTime(timed.at)
	event := corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: name, Annotations: timed.Request.Annotations()},
		InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: t.Namespace, Name: t.Pod, UID: types.UID(t.PodUID)},
		Type:           corev1.EventTypeNormal, Reason: timed.Reason, Message: timed.Message,
		Source:         corev1.EventSource{Component: agent, Host: node},
		FirstTimestamp: at, LastTimestamp: at, Count: 1,
	}
	if t.Container != "" {
		event.InvolvedObject.FieldPath = "spec.containers{" + t.Container + "}"
	}
	if timed.Warning {
		event.Type = corev1.EventTypeWarning
	}
	return client.Create(ctx, Path("api", "v1", "namespaces", t.Namespace, "events"), event, nil)
}
