package hotplug

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// TestModel drives the manager with random requests, faults and outside events. The world checks the promises
// after every call to a dependency. Search further with -rapid.seed=0 -rapid.checks=100000.
func TestModel(t *testing.T) {
	search(t, func(t *rapid.T, m *model) {
		t.Repeat(map[string]func(*rapid.T){
			"attach": m.randomAttach, "attach again": m.randomAttach, "detach": m.randomDetach,
			"scale": m.randomScale, "move": m.randomMove, "move again": m.randomMove, "renew": m.randomRenew, "annotate": m.randomAnnotation,
			"serve a pod": m.randomServePod, "change a pod's GPUs": m.randomPodChange,
			"event": func(t *rapid.T) { m.drawEvent(t)() }, "another event": func(t *rapid.T) { m.drawEvent(t)() },
			"reconcile": func(t *rapid.T) { m.withFault(m.drawFault(t), m.reconcileAll) },
			"outage":    m.outage, "restart": m.randomRestart, "settle": func(*rapid.T) { m.settleAndCheck() },
			"": func(*rapid.T) { m.checkAlways() },
		})
	})
}

// search runs play on many random nodes, and then checks that each settles and can be emptied.
func search(t *testing.T, play func(*rapid.T, *model)) {
	given := map[string]bool{}
	flag.Visit(func(f *flag.Flag) { given[f.Name] = true })
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "300", "rapid.steps": "60", "rapid.nofailfile": "true"} {
		if !given[name] {
			if err := flag.Set(name, value); err != nil {
				t.Fatal(err)
			}
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			m := &model{daemon: newDaemon(t), promised: map[string]target.Target{}, promisedUntil: map[string]time.Time{}}
			m.oldKubelet = rapid.IntRange(0, 7).Draw(t, "kubelet") == 7
			m.opensAtRevoke = rapid.Bool().Draw(t, "opens at revoke")
			if rapid.IntRange(0, 2).Draw(t, "MIG") == 2 {
				m.splitLastGPUs()
			}
			if rapid.IntRange(0, 2).Draw(t, "DRA") == 2 {
				m.oldKubelet = false
				m.switchKind()
			}
			m.createPod(pod{name: "a", containers: []string{"main", "side"}})
			m.createPod(pod{name: "b", hooked: true, nonRoot: rapid.Bool().Draw(t, "b is not root")})
			unconfined := pod{name: "root", privileged: true}
			if rapid.Bool().Draw(t, "by the hook") {
				unconfined = pod{name: "root", hooked: true, seesAll: true}
			}
			unconfined.nonRoot = rapid.Bool().Draw(t, "root is not root")
			m.createPod(unconfined)
			play(t, m)
			m.settleAndCheck()
			m.emptyNode()
		})
	})
}

// model is a daemon and what its callers have been promised.
type model struct {
	*daemon
	// promised has the GPUs that were acknowledged, and that nothing has had cause to take away since.
	promised map[string]target.Target
	// promisedUntil is when the lease of each ends, if it has one.
	promisedUntil map[string]time.Time
}

func (m *model) drawTarget(t *rapid.T) target.Target {
	var targets []target.Target
	for _, p := range values(m.pods) {
		for _, name := range p.containers {
			targets = append(targets, p.target(name))
		}
	}
	return rapid.SampledFrom(targets).Draw(t, "target")
}

func (m *model) drawFault(t *rapid.T) fault {
	f := fault{kind: rapid.SampledFrom([]faultKind{noFault, noFault, errorBefore, errorAfter, crashBefore, crashAfter, interruption, interruption}).Draw(t, "fault")}
	f.after = int(rapid.Uint64().Draw(t, "after") * 2654435761 % 72) // rapid favours small numbers
	if f.kind == interruption {
		f.interrupt = m.drawEvent(t)
	}
	return f
}

func (m *model) drawClass(t *rapid.T) string {
	if m.hasUsedDRA && rapid.IntRange(0, 3).Draw(t, "class") == 3 {
		return evenClass
	}
	return ""
}

func (m *model) randomAttach(t *rapid.T) {
	to, f := m.drawTarget(t), m.drawFault(t)
	req := attachTo(to, rapid.IntRange(1, 3).Draw(t, "count"), rapid.Bool().Draw(t, "gang"))
	count := *req.Count
	if rapid.IntRange(0, 3).Draw(t, "by name") == 3 {
		req.Count, req.GPUs = nil, uuids(rapid.Permutation(m.gpus).Draw(t, "gpus")[:count])
	}
	drawTerms(t, &req)
	req.DeviceClass = m.drawClass(t)
	req.RequestID = fmt.Sprint("attach-", m.next())
	var result api.Result
	var err error
	try := func() { result, err = m.m.Attach(context.Background(), req) }
	_, crashed := m.withFault(f, try)
	retried := rapid.Bool().Draw(t, "retry")
	if retried {
		try()
	}
	mine := where(m.m.attachments(), func(a ledger.Attachment) bool { return a.Request == req.RequestID && a.Revocation.Reason == "" })
	t.Logf("attach %v: %d attachments, crashed %v, error %v", to, len(result.Attachments), crashed, err)
	switch {
	case f.kind == interruption: // whatever was true when it answered may be untrue already
	case crashed && !retried:
		if len(mine) != 0 && len(mine) != count {
			t.Fatalf("a crash left %d of %d GPUs", len(mine), count)
		}
	case err != nil:
		if len(mine) > 0 {
			t.Fatalf("a failed attach left %v: %v", mine, err)
		}
	case len(mine) != count || len(result.Attachments) != count:
		t.Fatalf("asked for %d, was told of %d, and the ledger has %d", count, len(result.Attachments), len(mine))
	default:
		for _, a := range result.Attachments {
			if !m.running(to).opens(m.gpu(a.GPU.UUID)) || m.slaveOf(m.gpu(a.GPU.UUID)) == nil {
				t.Fatalf("attach succeeded, and %s cannot be opened or is not reserved", a.GPU.UUID)
			}
			if req.GPUs != nil && !slices.Contains(req.GPUs, a.GPU.UUID) {
				t.Fatalf("asked for %v, and got %s", req.GPUs, a.GPU.UUID)
			}
			if !inClass(m.gpu(a.GPU.UUID), req.DeviceClass) {
				t.Fatalf("asked for the class %s, and got %s", req.DeviceClass, a.GPU.UUID)
			}
			m.promise(a, to)
		}
	}
}

func (m *model) randomDetach(t *rapid.T) {
	from, f := m.drawTarget(t), m.drawFault(t)
	req := api.DetachRequest{Namespace: from.Namespace, Pod: from.Pod, Force: rapid.Bool().Draw(t, "force"), RequestID: fmt.Sprint("detach-", m.next())}
	named := m.gpus
	switch rapid.IntRange(0, 3).Draw(t, "scope") {
	case 0:
		req.Namespace, req.Pod, req.All = "", "", true
	case 1:
		named = []device.GPU{rapid.SampledFrom(m.gpus).Draw(t, "gpu")}
		req.GPUs = uuids(named)
	}
	concerns := func(user target.Target) bool { return req.All || user.Pod == from.Pod }
	promisedBefore := maps.Clone(m.promised)
	for _, g := range named {
		m.mayKill[g.UUID] = m.mayKill[g.UUID] || req.Force
		if concerns(m.promised[g.UUID]) {
			delete(m.promised, g.UUID)
		}
	}
	var result api.Result
	var err error
	try := func() { result, err = m.m.Detach(context.Background(), req) }
	_, crashed := m.withFault(f, try)
	if crashed {
		try()
	}
	t.Logf("detach %+v: %d attachments, crashed %v, error %v", req, len(result.Attachments), crashed, err)
	if f.kind == noFault && !req.Force && (errors.Is(err, api.ErrBusy) || errors.Is(err, api.ErrInvalid)) {
		m.promised = promisedBefore // a refusal changes nothing
	}
	if err != nil {
		return
	}
	for _, g := range named {
		if slices.ContainsFunc(m.users(g), concerns) {
			t.Fatalf("detach succeeded, and %v still has %s", m.users(g), g.UUID)
		}
	}
	for _, a := range result.Attachments {
		if m.slaves[a.SlavePod] != nil && len(m.slaves[a.SlavePod].gpus) > 0 {
			t.Fatalf("detach succeeded, and %s is still reserved", a.GPU.UUID)
		}
	}
}

func (m *model) outage(t *rapid.T) {
	parts := []string{"", "", "", apiServer, kubelet, runtime, driver, disk, systemd}
	if m.usesDRA {
		parts = append(parts, draDriver, preparing)
	}
	part := rapid.SampledFrom(parts).Draw(t, "down")
	clear(m.down)
	m.down[part] = true
}

func (m *model) randomRestart(t *rapid.T) {
	switch rapid.IntRange(0, 5).Draw(t, "how") {
	case 4:
		rebootKnown := !m.stored().Rebuilding
		t.Logf("the node reboots")
		m.reboot()
		clear(m.promised)
		m.restart()
		if m.settleAndCheck(); len(m.slaves) > 0 && rebootKnown {
			t.Fatalf("%d reservations outlived a reboot", len(m.slaves))
		}
	case 5:
		// The documented limits of a rebuild: it starts from the slave pods, and reaches a pod through the running container.
		m.settleAndCheck()
		if len(where(m.m.attachments(), ledger.Attachment.IsReserved)) < len(m.m.attachments()) || m.m.attachments().Any(ledger.Attachment.IsMoveSource) ||
			slices.ContainsFunc(m.procs, func(p *proc) bool { return m.running(p.run.target) == nil }) {
			t.Skip("too much is lost at once")
		}
		t.Logf("the ledger is lost")
		m.disk = nil
		m.leftovers = m.leftovers || slices.ContainsFunc(m.runs, func(r *run) bool {
			return r.blocked || r.pod.privileged && len(r.nodes) > len(r.initial) // a rebuild takes all of its files for its own
		})
		m.restart()
		m.withFault(fault{kind: crashAfter, after: rapid.IntRange(0, 90).Draw(t, "crash")}, m.reconcileAll)
		m.settleAndCheck()
	}
	m.restart()
}

func (m *model) settleAndCheck() {
	m.settle()
	for uuid, owner := range m.promised {
		p := m.pods[owner.Pod]
		if until := m.promisedUntil[uuid]; p == nil || p.uid != owner.PodUID || p.finished || !until.IsZero() && !time.Now().Before(until) {
			delete(m.promised, uuid)
		} else if !slices.ContainsFunc(m.m.attachments(), func(a ledger.Attachment) bool {
			// A failed move keeps its source waiting while a process holds the GPU at the destination, which checkSettled has verified.
			return a.GPU.UUID == uuid && a.Target == owner && (a.Phase == ledger.Attached || a.IsMoveSource())
		}) {
			m.t.Fatalf("%v was promised %s, and has lost it", owner, uuid)
		}
	}
}

// emptyNode checks that whatever has happened, every GPU can be had back.
func (m *model) emptyNode() {
	m.procs, m.opensAtRevoke = nil, false
	m.reconcileAll() // an undone move keeps its source until the holders have gone
	m.reconcileAll()
	for _, pod := range m.m.AnnotatedPods() {
		m.done(m.m.ServeAnnotation(context.Background(), target.AnnotationRequest{Target: pod}))
	}
	if _, err := m.m.Detach(context.Background(), api.DetachRequest{All: true}); err != nil {
		m.t.Fatalf("detach all: %v", err)
	}
	time.Sleep(ledger.ReceiptAge)
	m.settle()
	if state := m.stored(); len(m.slaves)+len(m.claims)+len(state.Attachments)+len(state.Grants)+len(state.Receipts)+len(state.Queue)+len(state.AnnotationRequests)+len(m.allocator.Queue()) > 0 {
		m.t.Fatalf("an empty node still has %d slave pods, %d claims and the ledger %+v", len(m.slaves), len(m.claims), state)
	}
}
