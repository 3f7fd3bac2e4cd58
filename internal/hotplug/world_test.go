package hotplug

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/quota"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const (
	nodeName  = "node"
	capsMajor = 236
	podGrace  = 30 * time.Second
)

type failer interface {
	Helper()
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
}

// world is a node in miniature: the cluster, the kubelet, the kernel and the disk. It stands in for every dependency.
type world struct {
	t  failer
	mu sync.Mutex

	gpus    []device.GPU
	pods    map[string]*pod
	runs    []*run
	procs   []*proc
	slaves  map[string]*slave
	changed chan struct{}
	// finished is an ordinary pod that has ended, which an old kubelet still lists.
	finished reserve.Allocations
	// unlisted is a GPU that the scheduler has given to a pod which the kubelet does not list yet.
	unlisted string
	cordoned bool
	// kubeletLag is how long the kubelet still lists a slave pod that the daemon has deleted.
	kubeletLag time.Duration
	// scheduling is how long the scheduler takes.
	scheduling         time.Duration
	creates            int
	placeholderCreates int
	podReads           int
	// quota is how many GPUs each namespace may have, or 0 for any number. acquired has the requests that count against it.
	quota    int
	acquired map[string]quota.Request
	// unpatchable says that the daemon may not relabel slave pods.
	unpatchable bool
	// unsearchable makes every search for holders fail.
	unsearchable bool
	// hung is how many of the first GPUs do not answer the driver, unknown to the device plugin.
	hung int
	// oldKubelet does not tell what the device plugin offers.
	oldKubelet bool
	// usesDRA says that the DRA driver offers the GPUs, and detectedDRA that the running daemon has last seen it so.
	usesDRA, detectedDRA, hasUsedDRA bool
	// claims has each slave pod's ResourceClaim, by the name of the pod.
	claims       map[string]reserve.Selection
	claimCreates int
	// mixedMIG gives MIG devices a resource of their own.
	mixedMIG bool
	// firstChoice is the GPU at which the device plugin starts to look for a free one.
	firstChoice int
	// computed is when each GPU last computed. unmetered says that the driver has no utilisation.
	computed      map[string]time.Time
	noUtilisation bool
	// controlHolders have only the control device files open. unexplained has the GPUs with memory of no listed process.
	controlHolders []*proc
	unexplained    []string
	// driverCalls counts the calls that would start NVML, and signals the calls of Signal.
	driverCalls, signals int
	// kubeletCalls counts the calls to the kubelet, and inspections the reads of a container's device files.
	kubeletCalls, inspections int
	// uvmMajor is 0 while nvidia-uvm is not loaded.
	uvmMajor uint32
	// advice is what Files has to say about every container.
	advice []api.Warning
	// step is how far the wall clock has been set forward since booted.
	booted time.Time
	step   atomic.Int64

	// ledger is the running daemon's. crashed says that the daemon has been killed.
	ledger  *ledger.Ledger
	crashed bool
	// slow is how long each call to a dependency takes.
	slow map[string]time.Duration
	// noRoom makes the scheduler refuse slave pods. finalizers keep slave pods from going.
	noRoom     bool
	finalizers []string
	// hiddenFilter says that the kernel does not show its device programs, and unstarted that the runtime lists no container.
	hiddenFilter, unstarted bool
	// nodeReplaced says that the slave pods which are being deleted belonged to an earlier Node object.
	nodeReplaced bool
	// beforeComputing is called when the driver is asked for its processes.
	beforeComputing func()
	// thoroughSearches counts the searches for holders that may freeze the pod.
	thoroughSearches int
	// onEvent gets each Event as it is recorded, and must not block.
	onEvent func(target.Event)

	disk   []byte
	boot   int
	serial int
	events []target.Event
	down   map[string]bool
	fault  fault

	// window has the GPUs whose reservation was taken from under a container that had them.
	window map[string]bool
	// mayKill has the GPUs whose holders someone has given cause to end.
	mayKill map[string]bool
	// opensAtRevoke has a process open each GPU at the worst moment, just before it is revoked.
	opensAtRevoke bool
	// interrupted says that the world changed under the present operation, which cannot know yet.
	interrupted bool
	// healthySince is when all parts came back for a rest, if one is on.
	healthySince time.Time
	// leftovers says that removing a device file has failed, so that files may stay behind.
	leftovers bool
}

type pod struct {
	// namespace is "ml" if it is empty.
	namespace, name, uid  string
	containers            []string
	privileged            bool
	own                   []device.GPU
	terminating, finished bool
	// hooked says that NVIDIA's legacy hook gave it the control nodes and its own GPUs, or with seesAll every GPU.
	hooked, seesAll bool
	// nonRoot says that its user has no permission to open the device files that it was started with.
	nonRoot  bool
	done     []string
	priority target.Priority
}

// run is one run of a container.
type run struct {
	ref          container.Ref
	target       target.Target
	pod          *pod
	alive        bool
	rules, nodes map[device.File]bool
	// covered has the device files that are mounted over its own, and driverProc says that it has our /proc/driver/nvidia.
	covered    map[device.File]bool
	driverProc bool
	// initial has the devices that it was started with.
	initial []device.File
	// blocked says that the container has put something in the way of new nodes.
	blocked bool
	// opensAtGrant has a process open each GPU as soon as it is allowed, through a node of its own.
	opensAtGrant bool
	// files says that it has driver files of ours, and filesWhole that it has all of them.
	files, filesWhole bool
}

// proc is a process that holds a GPU.
type proc struct {
	pid                                int
	run                                *run
	gpu                                device.GPU
	ignoresTerm, unkillable, inSidecar bool
	terminated                         time.Time
	// computesOn is the GPU that it keeps busy, if any.
	computesOn string
	// listedOnly says that it has no device file open, so that only the driver's list shows it.
	listedOnly bool
	// monitor says that it has no CUDA context, and opaque that it cannot be inspected.
	monitor, opaque bool
}

func (p *proc) hasContext() bool { return !p.monitor && !p.opaque }

type slave struct {
	reserve.Slave
	// gpus are those that the scheduler counts as the pod's.
	gpus []device.GPU
	// prepared are those that the DRA driver has prepared, or that the pod still runs with after it has lost its reservation.
	prepared []device.GPU
	// awaitsClaim says that the daemon is about to create the pod's claim.
	awaitsClaim bool
	// stopsAt is when a deleted pod with a prepared claim goes, if the DRA driver runs.
	admittedAt, stopsAt time.Time
}

func newWorld(t failer) *world {
	w := &world{
		t: t, pods: map[string]*pod{}, slaves: map[string]*slave{}, claims: map[string]reserve.Selection{}, changed: make(chan struct{}),
		slow: map[string]time.Duration{}, down: map[string]bool{}, window: map[string]bool{}, mayKill: map[string]bool{},
		computed: map[string]time.Time{}, booted: time.Now().Add(-time.Hour),
	}
	for i := range 4 {
		w.gpus = append(w.gpus, device.GPU{
			GPU:   api.GPU{UUID: fmt.Sprintf("GPU-aa%d00000-0000-4000-8000-000000000000", i), Index: i, Minor: 3 - i, BusID: fmt.Sprintf("00000000:1%d:00.0", i)},
			Files: []device.File{deviceFile(fmt.Sprint("nvidia", 3-i), 195, uint32(3-i))},
		})
	}
	w.loadUVM(509)
	return w
}

// splitLastGPUs replaces the last two GPUs with two MIG devices of one parent. A device's first file is its own.
func (w *world) splitLastGPUs() {
	parent := w.gpus[2]
	for i := range uint32(2) {
		mig := parent
		mig.UUID = fmt.Sprintf("MIG-bb%d00000-0000-4000-8000-000000000000", i)
		mig.Files = []device.File{deviceFile(fmt.Sprint("nvidia-caps/nvidia-cap", i), capsMajor, i), parent.Files[0]}
		w.gpus[2+i] = mig
	}
}

func deviceFile(name string, major, minor uint32) device.File {
	return device.File{Path: "/dev/" + name, Number: device.Number{Major: major, Minor: minor}}
}

func (w *world) uptime() time.Duration { return time.Since(w.booted) - time.Duration(w.step.Load()) }

func (w *world) next() int {
	w.serial++
	return w.serial
}

func (p *pod) target(container string) target.Target {
	return target.Target{Namespace: cmp.Or(p.namespace, "ml"), Pod: p.name, PodUID: p.uid, Container: container}
}

// native reports whether the container has a device by its own right.
func (r *run) native(n device.File) bool { return slices.Contains(r.initial, n) }

// allows reports whether the container's cgroup allows a device. A privileged one also allows those that did not exist at its start.
func (r *run) allows(n device.File) bool { return r.rules[n] || r.pod.privileged }

// restricted reports whether the container has a device file that its user may not open.
func (r *run) restricted(n device.File) bool { return r.pod.nonRoot && r.native(n) && !r.covered[n] }

// opens reports whether a process in the container can use the GPU.
func (r *run) opens(g device.GPU) bool {
	return r != nil && r.alive && !slices.ContainsFunc(slices.Concat(g.Files, g.Control), func(n device.File) bool { return !r.allows(n) || !r.nodes[n] || r.restricted(n) })
}

func (w *world) running(t target.Target) *run {
	return find(w.runs, func(r *run) bool { return r.alive && r.target == t })
}

// openable returns the GPUs that a container can use.
func (w *world) openable(t target.Target) []device.GPU { return where(w.gpus, w.running(t).opens) }

func (w *world) gpu(uuid string) device.GPU {
	return find(w.gpus, func(g device.GPU) bool { return g.UUID == uuid })
}

func (w *world) slaveList() []*slave { return values(w.slaves) }

func (w *world) slaveOf(g device.GPU) *slave {
	for _, s := range w.slaves {
		if hasGPU(s.gpus, g) {
			return s
		}
	}
	return nil
}

func (w *world) ordinaryOwner(g device.GPU) *pod {
	return find(values(w.pods), func(p *pod) bool { return !p.finished && hasGPU(p.own, g) })
}

func (w *world) free() []device.GPU {
	return where(slices.Concat(w.gpus[w.firstChoice:], w.gpus[:w.firstChoice]), func(g device.GPU) bool {
		return w.slaveOf(g) == nil && w.ordinaryOwner(g) == nil && g.UUID != w.unlisted
	})
}

// users returns the containers that can open the GPU, or hold it, by a grant.
func (w *world) users(g device.GPU) (users []target.Target) {
	for _, r := range w.runs {
		held := slices.ContainsFunc(w.procs, func(p *proc) bool { return p.run == r && p.gpu.UUID == g.UUID })
		if (held || r.alive && r.rules[g.Files[0]]) && !r.native(g.Files[0]) {
			users = union(users, []target.Target{r.target})
		}
	}
	return users
}

// stored returns the ledger as the next daemon would find it.
func (w *world) stored() ledger.State {
	if w.disk == nil {
		return ledger.State{Version: ledger.Version, Rebuilding: true}
	}
	var state ledger.State
	if err := json.Unmarshal(w.disk, &state); err != nil {
		w.t.Fatalf("the stored ledger does not parse: %v", err)
	}
	return state
}

func (w *world) announce() {
	w.runDRA()
	w.bindPlaceholders()
	close(w.changed)
	w.changed = make(chan struct{})
}

func hasGPU(list []device.GPU, g device.GPU) bool {
	return slices.ContainsFunc(list, func(other device.GPU) bool { return other.UUID == g.UUID })
}

func find[E any](list []E, match func(E) bool) (found E) {
	if i := slices.IndexFunc(list, match); i >= 0 {
		return list[i]
	}
	return found
}

// values is in a fixed order, so that a seed gives the same run.
func values[V any](m map[string]V) (list []V) {
	for _, key := range slices.Sorted(maps.Keys(m)) {
		list = append(list, m[key])
	}
	return list
}
