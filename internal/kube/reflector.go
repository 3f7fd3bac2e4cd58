package kube

import (
	"context"
	"net/url"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
)

// Collection is a set of objects to [Follow], and the callbacks that receive them. They are called one at a time.
type Collection[T any] struct {
	// Kind is the kind of one object, such as "Pod".
	Kind, Path string
	// Select returns the selectors for a node, in a map that Follow may change.
	Select func(node string) url.Values

	// Listed receives all current objects, at the start and whenever the watch cannot be resumed.
	Listed func([]T)
	// Changed receives an object that was added or modified. gone says that it was deleted or is no longer selected.
	Changed func(object *T, gone bool)
	// Broken receives the reason why the objects may be out of date. That holds until Listed or Resumed is called.
	Broken func(error)
	// Resumed says that a broken watch works again, and has continued from where it stopped.
	Resumed func()
}

// SelectByNodeLabel selects the objects that a node's daemon has created.
func SelectByNodeLabel(node string) url.Values {
	return url.Values{"labelSelector": {NodeKey + "=" + LabelValue(node)}}
}

// Follow lists and watches a collection with client-go's Reflector until ctx ends.
func Follow[T any, P object[T]](ctx context.Context, cluster *Cluster, collection Collection[T]) {
	store := &callbackStore[T]{collection: collection}
	defer store.close()
	source := &listWatch[T, P]{cluster: cluster, collection: collection, store: store, backoff: newWatchBackoff()}
	// The real back-off is in listWatch. The Reflector's own cannot be cut short, and is not reset by a healthy watch.
	reflector := cache.NewReflectorWithOptions(source.forReflector(), P(new(T)), store, cache.ReflectorOptions{
		Name: collection.Path, Backoff: &wait.Backoff{},
	})
	// listWatch reports every failure through Broken, so the Reflector's errors and its log are discarded.
	ctx = klog.NewContext(ctx, klog.Logger{})
	wait.UntilWithContext(ctx, func(ctx context.Context) { _ = reflector.ListAndWatchWithContext(ctx) }, time.Millisecond)
}

// callbackStore is a [cache.ReflectorStore] that stores nothing, and passes each change to a collection's callbacks.
// Callers keep only the few fields that they need, which takes far less memory than whole objects.
type callbackStore[T any] struct {
	collection Collection[T]

	mu sync.Mutex
	// brokenSince is zero while the objects are current.
	brokenSince time.Time
	// closed suppresses callbacks from goroutines that outlive the Reflector for a moment.
	closed bool
}

func (s *callbackStore[T]) Add(object any) error    { return s.changed(object, false) }
func (s *callbackStore[T]) Update(object any) error { return s.changed(object, false) }
func (s *callbackStore[T]) Delete(object any) error { return s.changed(object, true) }
func (s *callbackStore[T]) Resync() error           { return nil }

func (s *callbackStore[T]) Replace(objects []any, _ string) error {
	items := make([]T, len(objects))
	for i, object := range objects {
		items[i] = *object.(*T)
	}
	s.locked(func() {
		s.brokenSince = time.Time{}
		s.collection.Listed(items)
	})
	return nil
}

func (s *callbackStore[T]) changed(object any, gone bool) error {
	s.locked(func() { s.collection.Changed(object.(*T), gone) })
	return nil
}

func (s *callbackStore[T]) markBroken(err error) {
	s.locked(func() {
		if s.brokenSince.IsZero() {
			s.brokenSince = time.Now()
		}
		s.collection.Broken(err)
	})
}

// markResumed does nothing once the watch's context has ended, so that it cannot undo the report of that watch's failure.
func (s *callbackStore[T]) markResumed(watch context.Context) {
	s.locked(func() {
		if !s.brokenSince.IsZero() && watch.Err() == nil {
			s.brokenSince = time.Time{}
			s.collection.Resumed()
		}
	})
}

func (s *callbackStore[T]) brokenLongerThan(limit time.Duration) (longer bool) {
	s.locked(func() { longer = !s.brokenSince.IsZero() && time.Since(s.brokenSince) > limit })
	return longer
}

func (s *callbackStore[T]) close() { s.locked(func() { s.closed = true }) }

func (s *callbackStore[T]) locked(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		do()
	}
}
