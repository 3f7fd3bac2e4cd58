package selfservice

import (
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// A pod and its namespace each get a burst of Events, and after that one Event per interval.
const (
	podBurst          = 15
	podInterval       = 10 * time.Second
	namespaceBurst    = 100
	namespaceInterval = time.Second
	// Replies have limits of their own, because a client waits for them, and takes a delay of some seconds for silence.
	replyBurst             = 30
	replyInterval          = time.Second
	namespaceReplyBurst    = 100 // with namespaceBurst, less than the queue of Events that all namespaces share
	namespaceReplyInterval = 200 * time.Millisecond

	// maxMessage is the longest message that the Events API accepts, in bytes.
	maxMessage = 1024
)

// eventLimiter keeps a tenant from filling etcd and the journal, and from crowding out the Events of other tenants.
type eventLimiter struct{ pod, namespace limiters }

type limiters struct{ events, replies *rate.Limiter }

// newEventLimiter returns a pod's limiter. namespace is what the namespace's pods share, and is zero for its first pod.
func newEventLimiter(namespace limiters) eventLimiter {
	if namespace == (limiters{}) {
		namespace = limiters{rate.NewLimiter(rate.Every(namespaceInterval), namespaceBurst), rate.NewLimiter(rate.Every(namespaceReplyInterval), namespaceReplyBurst)}
	}
	return eventLimiter{limiters{rate.NewLimiter(rate.Every(podInterval), podBurst), rate.NewLimiter(rate.Every(replyInterval), replyBurst)}, namespace}
}

func (l eventLimiter) allow(e target.Event) bool {
	pod, namespace := l.pod.events, l.namespace.events
	if e.Request.ReplyID != "" {
		pod, namespace = l.pod.replies, l.namespace.replies
	}
	return pod.Tokens() >= 1 && namespace.Allow() && pod.Allow()
}

// eventRecorder records Events without repeating them. Over the rate limit it defers the newest Event and drops
// older ones, so that the pod's last Event always describes its current state.
type eventRecorder struct {
	record  func(target.Event)
	limiter eventLimiter

	mu sync.Mutex
	// last is the most recent Event, and lastTopic is its topic. Both are zero once it no longer applies.
	last      target.Event
	lastTopic string
	// deferred retries the most recent Event, if the rate limit has held it back.
	deferred *time.Timer
}

// recordOnce records an Event, unless the previous one had the same topic.
func (r *eventRecorder) recordOnce(topic string, e target.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if topic == r.lastTopic {
		return
	}
	if len(e.Message) > maxMessage {
		e.Message = strings.ToValidUTF8(e.Message[:maxMessage-len("...")], "") + "..."
	}
	r.dropDeferred()
	r.last, r.lastTopic = e, topic
	r.recordOrDefer(e)
}

// reset is called when the most recent Event no longer applies. It drops that Event if it is still deferred,
// and allows its topic again.
func (r *eventRecorder) reset() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.dropDeferred()
	r.last, r.lastTopic = target.Event{}, ""
}

// warn records a warning once for as long as it applies. An empty message says that it no longer does.
func (r *eventRecorder) warn(e target.Event) {
	if e.Message == "" {
		r.reset()
		return
	}
	e.Warning = true
	r.recordOnce(e.Message, e)
}

func (r *eventRecorder) current() target.Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.last
}

func (r *eventRecorder) recordOrDefer(e target.Event) {
	if r.limiter.allow(e) {
		r.record(e)
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(namespaceInterval, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.deferred == timer { // the Event may have been dropped while this function waited for the lock
			r.recordOrDefer(e)
		}
	})
	r.deferred = timer
}

func (r *eventRecorder) dropDeferred() {
	if r.deferred != nil {
		r.deferred.Stop()
		r.deferred = nil
	}
}
