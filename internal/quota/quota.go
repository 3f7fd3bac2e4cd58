// Package quota keeps one GPUAttachment in the API server for each GPU that a pod of this node has or waits for.
//
// A request gets its objects before it gets a GPU, so a ResourceQuota on their count caps a namespace across all nodes.
// Everything else follows the ledger in the background, and no revocation waits for it. Without the CRD, nothing is capped.
//
// The objects of a namespace are interchangeable. One that is no longer needed can be given to another pod, which is how
// a GPU moves within a namespace whose quota is full.
package quota

import (
	"log/slog"
	"sync"
	"time"

	"k8s.io/client-go/util/workqueue"

	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// Dependencies are what a [Controller] calls.
type Dependencies struct {
	Ledger  *ledger.Ledger
	Cluster *kube.Cluster
	Events  target.Recorder
	Uptime  func() ledger.Uptime
	Log     *slog.Logger
}

// Request asks for room in a namespace's quota.
type Request struct {
	// ID is the request that the ledger names in the attachments, once they are admitted.
	ID     string
	Target target.Target
	Pod    target.Pod
	Count  int
	// Resource and Source are those of an attachment.
	Resource, Source string
	// Message says what the request waits for. Everyone in the namespace can read it.
	Message string
	// Polling says that the request is in the queue, and gets no GPU before it calls again.
	Polling bool
}

// Controller writes the objects of one node.
type Controller struct {
	deps    Dependencies
	started time.Time
	objects objectCache
	// locks let one goroutine at a time write a namespace's objects.
	locks async.Locks[string]
	// queue has the namespaces whose objects may differ from the ledger.
	queue workqueue.TypedDelayingInterface[string]

	mu sync.Mutex
	// requests have acquired their objects, and are in that order.
	requests []Request
	// failures has the requests whose last Acquire failed, by ID.
	failures map[string]failure
	// counted says by attachment ID whether a GPU has had an object since the CRD was found. It has no entry while that is unknown.
	counted map[string]bool
	// repairs has the namespaces in which an attachment lacks its object.
	repairs map[string]*repair
}

// New returns a controller. [Controller.Run] must be running for [Controller.Acquire] to succeed.
func New(deps Dependencies) *Controller {
	return &Controller{
		deps: deps, started: time.Now(), objects: newObjectCache(), queue: workqueue.NewTypedDelayingQueue[string](),
		failures: map[string]failure{}, counted: map[string]bool{}, repairs: map[string]*repair{},
	}
}

// HasSynced reports whether the node's objects have been listed. It never calls the API server.
func (c *Controller) HasSynced() bool {
	on, _, _ := c.objects.state()
	return on
}

func (c *Controller) locked(do func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	do()
}
