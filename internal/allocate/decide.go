package allocate

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

// This file has the rules of the queue. Its functions do no I/O and read no clock. A new rule goes into checkRules, and into the table test.

// snapshot is what is known of the node when a request is decided.
type snapshot struct {
	allocatable []reserve.Device
	allocations reserve.Allocations
	inventory   []device.GPU
	// staleInventory says that the driver was not asked again, so a GPU that did not answer may have recovered.
	staleInventory bool
	attachments    ledger.Attachments
	now            ledger.Uptime
}

// plan says how an admitted request may reserve.
type plan struct {
	// free has the IDs of the unallocated devices, and avoid those of them that the request must not take.
	free, avoid []string
	// spare is how many more devices are left after this request and the waiting requests before it.
	spare int
}

// errInProgress means that the outcome depends on other reservations, which end within seconds.
var errInProgress = errors.New("earlier reservations are in progress")

var errBeingReserved = refuse(waiting, "wait longer", "what is free is being reserved for another request")

// decide admits a request or says why not. queue has all requests in order, and may include this one.
// Requests for which there are enough GPUs reserve at the same time. Otherwise they take turns, so that two never get half each.
func decide(node snapshot, queue []entry, request entry) (plan, error) {
	p, err := checkRules(node, queue, request)
	if refused, ok := errors.AsType[*refusal](err); ok && refused.permanent {
		return p, err
	}
	needed := 0
	for _, other := range inProgress(queue, request) {
		if needed += other.Count; err != nil || other.selective || len(p.avoid) > 0 || needed > p.spare {
			return p, errInProgress
		}
	}
	return p, err
}

// checkWaiter is checkRules for a poll. It also spares a waiter an attempt, and its calls to the API server, when the GPUs that
// look free are being reserved for others. The end of each reservation wakes the waiter again.
func checkWaiter(node snapshot, queue []entry, request entry) (plan, error) {
	p, err := checkRules(node, queue, request)
	needed := 0
	for _, other := range inProgress(queue, request) {
		if other.state == reserving {
			needed += other.Count
		}
	}
	if err == nil && needed > p.spare {
		return p, errBeingReserved
	}
	return p, err
}

// checkRules has the rules that apply to every attempt, poll and dry run. A rule that makes a request wait for another
// must look only at those before it, or the two would wait for each other. Moves and lost GPUs are not subject to the rules.
func checkRules(node snapshot, queue []entry, request entry) (plan, error) {
	devices := idsOf(node.allocatable, request.Resource)
	p := plan{free: unallocated(devices, node.allocations)}
	if asked := max(request.Count, request.total); asked > len(devices) {
		tooMany := refuse(stalled, "ask for fewer", "asked for %d, but this node has only %d healthy GPUs", asked, len(devices))
		tooMany.permanent = true
		return p, tooMany
	}
	if err := checkTenantLimits(node, queue, request); err != nil {
		return p, err
	}

	// A device can be unallocated and still be an attachment's, if its slave pod was lost.
	available := without(p.free, node.attachments.HasDevice)
	suitable := filter(available, request.accepts)
	if len(suitable) < request.Count {
		return p, explainShortage(node, request, devices, suitable)
	}

	ahead, promised := waitingAhead(queue, request, len(p.free), node.now), 0
	for _, earlier := range ahead {
		promised += earlier.Count - len(earlier.named)
		available = without(available, earlier.names)
		suitable = without(suitable, earlier.names)
	}
	if len(suitable) < request.Count || len(available)-promised < request.Count {
		return p, refuse(waiting, "join the queue with --wait; `gpuhotplugctl status` shows it",
			"what is free is kept for %s in the queue", advice.CountOf(len(ahead), "earlier request"))
	}

	var unhealthy error
	usable := without(suitable, func(id string) bool {
		if node.staleInventory {
			return false
		}
		_, err := device.Identify(node.inventory, id)
		unhealthy = errors.Join(unhealthy, err)
		return err != nil
	})
	if len(usable) < request.Count {
		return p, unhealthy
	}
	p.avoid = without(p.free, func(id string) bool { return slices.Contains(usable, id) })
	p.spare = len(available) - promised - request.Count
	return p, nil
}

// before returns the entries in front of a request. If the request is not in the queue, that is all of them.
func before(queue []entry, request entry) []entry {
	if i := slices.IndexFunc(queue, func(e entry) bool { return e.Request == request.Request }); i >= 0 {
		return queue[:i]
	}
	return queue
}

// waitingAhead returns the waiting requests that this one must not overtake.
func waitingAhead(queue []entry, request entry, free int, now ledger.Uptime) []entry {
	return filter(before(queue, request), func(e entry) bool {
		// Tenants' requests keep their order: one that has yielded still goes first whenever enough GPUs are free for it.
		first := !e.yielded(now) || request.fromTenant() && e.fromTenant() && e.Count <= free
		return e.Resource == request.Resource && e.state == waiting && first
	})
}

// inProgress returns the other requests for the resource that are reserving, or that arrived earlier and are about to.
func inProgress(queue []entry, request entry) (others []entry) {
	earlier := len(before(queue, request))
	for i, e := range queue {
		if e.Request != request.Request && e.Resource == request.Resource && (e.state == reserving || e.state == arriving && i < earlier) {
			others = append(others, e)
		}
	}
	return others
}

// checkTenantLimits fails while a tenant's request would exceed what that tenant may have.
func checkTenantLimits(node snapshot, queue []entry, request entry) error {
	if !request.fromTenant() {
		return nil
	}
	// A process that we may not kill can keep a GPU past its lease. The pod must not collect more GPUs that way.
	if node.attachments.In(ledger.Revoking).Any(func(a ledger.Attachment) bool {
		return a.Terms.FromTenant() && a.Target.WholePod() == request.target.WholePod()
	}) {
		return refuse(stalled, "stop the process that has it open", "the pod still holds a GPU that was taken back")
	}
	ofPod := node.attachments.Where(func(a ledger.Attachment) bool {
		return a.Target.WholePod() == request.target.WholePod() && a.Phase != ledger.Releasing
	})
	if request.podLimit != 0 && len(ofPod)+request.Count > request.podLimit {
		return refuse(stalled, "free one", "the pod has %s, and may have %d", advice.CountOf(len(ofPod), "hot-plugged GPU"), request.podLimit)
	}
	namespace, limit := request.target.Namespace, request.namespaceLimit
	if limit == 0 {
		return nil
	}
	used := len(node.attachments.Where(func(a ledger.Attachment) bool {
		return a.Target.Namespace == namespace && a.Phase != ledger.Releasing && (a.Phase != ledger.Reserving || !a.IsMoveDestination())
	}))
	if used+request.Count > limit {
		return refuse(overLimit, "free one", "namespace %s has %s on this node, and may have %d", namespace, advice.CountOf(used, "hot-plugged GPU"), limit)
	}
	promised := 0
	for _, e := range before(queue, request) {
		if e.state == overLimit && e.target.Namespace == namespace && (!e.yielded(node.now) || used+e.Count <= limit) {
			promised += e.Count
		}
	}
	if used+promised+request.Count > limit {
		return refuse(overLimit, "free one", "what namespace %s may still have on this node is kept for its earlier requests", namespace)
	}
	return nil
}

func explainShortage(node snapshot, request entry, devices, suitable []string) error {
	for _, gpu := range request.named {
		if !slices.ContainsFunc(suitable, gpu.Is) {
			ids := filter(devices, gpu.Is)
			return refuse(waiting, "choose another, or free it", "GPU %d (%s) is not free (%s)", gpu.Index, gpu.UUID, node.describeOwners(ids))
		}
	}
	var others string
	if n := len(without(node.inventory, func(gpu device.GPU) bool { return slices.ContainsFunc(idsOf(node.allocatable, ""), gpu.Is) })); n > 0 {
		others = fmt.Sprintf("; the node leaves out %d more as unhealthy or hidden", n)
	}
	if request.fromTenant() { // a tenant must not learn of other pods
		return refuse(waiting, "ask for fewer", "%d of this node's %d GPUs are free%s", len(suitable), len(devices), others)
	}
	return refuse(waiting, "ask for fewer, or free one", "asked for %d, but %d of this node's %d GPUs are free (%s)%s",
		request.Count, len(suitable), len(devices), node.describeOwners(devices), others)
}

// wants reports whether the request waits for the attachment's GPU, or for its share of a limit.
func (e entry) wants(a ledger.Attachment) bool {
	switch {
	case e.target == a.Target || !e.connected():
		return false
	case e.state == overLimit:
		return e.target.Namespace == a.Target.Namespace
	case e.state == stalled && e.lacksClass:
		return e.Resource == a.Resource
	case e.state == stalled:
		return e.podLimit != 0 && e.target.WholePod() == a.Target.WholePod()
	}
	return e.state == waiting && e.Resource == a.Resource && e.accepts(a.DeviceID)
}

// names reports whether the request asks for this very device.
func (e entry) names(id string) bool {
	return slices.ContainsFunc(e.named, func(gpu device.GPU) bool { return gpu.Is(id) })
}

func (e entry) accepts(id string) bool { return len(e.named) == 0 || e.names(id) }

func without[E any](list []E, drop func(E) bool) []E {
	return slices.DeleteFunc(slices.Clone(list), drop)
}

func filter[E any](list []E, keep func(E) bool) []E {
	return without(list, func(e E) bool { return !keep(e) })
}
