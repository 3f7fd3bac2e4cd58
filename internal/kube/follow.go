package kube

import (
	"context"
	"math/rand/v2"
	"net/url"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/gpuhotplug/gpuhotplug/api"
)

const (
	firstRetry = 100 * time.Millisecond
	lastRetry  = 2 * time.Second
	// watchSeconds is the least time after which the server is asked to end a watch, so that a dead one is noticed.
	watchSeconds = 300
	// watchSlack is how much longer we wait for that. A proxy can keep a watch open after the server behind it has gone.
	watchSlack = 30 * time.Second
)

// Collection is a set of objects to [Follow]. Its functions are called one at a time.
type Collection[T any] struct {
	// Kind is that of one object, such as "Pod".
	Kind, Path string
	// Select returns the selectors for a node, in a map that Follow may change.
	Select func(node string) url.Values

	// Listed gets all that there are now: first, and again after Broken.
	Listed func([]T)
	// Changed gets one that came or changed. One that is gone was deleted, or is no longer selected.
	Changed func(object *T, gone bool)
	// Broken says why what was told may be out of date.
	Broken func(error)
}

// versioned is a pointer to a Kubernetes object.
type versioned[T any] interface {
	*T
	GetResourceVersion() string
}

// Follow lists a collection and then watches it, and starts over whenever that fails, until ctx ends.
func Follow[T any, P versioned[T]](ctx context.Context, cluster *Cluster, c Collection[T]) {
	for delay := firstRetry; ; delay = min(2*delay, lastRetry) {
		start := time.Now()
		c.Broken(listAndWatch[T, P](ctx, cluster, c))
		if time.Since(start) > lastRetry {
			delay = firstRetry
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(delay/2 + rand.N(delay/2)): // spreads a fleet's return after an outage
		}
	}
}

func listAndWatch[T any, P versioned[T]](ctx context.Context, cluster *Cluster, c Collection[T]) error {
	client, node, err := cluster.Connect(ctx)
	if err != nil {
		return err
	}
	query := c.Select(node)
	var list struct {
		Kind     string          `json:"kind"`
		Metadata metav1.ListMeta `json:"metadata"`
		Items    []T             `json:"items"`
	}
	// With no resourceVersion the list is current. A stale one would make a new object look deleted.
	if err := client.Get(ctx, c.Path+"?"+query.Encode(), &list); err != nil || list.Kind != c.Kind+"List" {
		return Unexpected(err) // any JSON decodes as an empty list, which would read as "all were deleted"
	}
	c.Listed(list.Items)

	query.Set("watch", "true")
	query.Set("allowWatchBookmarks", "true")
	for version := list.Metadata.ResourceVersion; ; {
		// The credential may have been replaced, and the one before revoked.
		if client, _, err = cluster.Connect(ctx); err != nil {
			return err
		}
		query.Set("resourceVersion", version)
		seconds := watchSeconds + rand.N(watchSeconds)
		query.Set("timeoutSeconds", strconv.Itoa(seconds))
		start := time.Now()
		bounded, cancel := context.WithTimeout(ctx, time.Duration(seconds)*time.Second+watchSlack)
		err := Watch(bounded, client, c.Path+"?"+query.Encode(), func(event watch.EventType, object *T) {
			version = P(object).GetResourceVersion()
			if event != watch.Bookmark {
				c.Changed(object, event == watch.Deleted)
			}
		})
		cancel()
		if err == nil && time.Since(start) < watchSeconds*time.Second {
			err = api.Errorf(api.ErrUnavailable, "the API server ended the watch of %s: retry", c.Path)
		}
		if err != nil {
			return Unexpected(err)
		}
	}
}
