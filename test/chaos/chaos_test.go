// Package chaos runs random operations and faults against the test node, while an independent checker watches.
package chaos

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

const (
	operators = 2
	// faultsPerLeakCheck is the number of faults between two checks for leaks.
	faultsPerLeakCheck = 10
	stateDir           = "/var/lib/gpuhotplug"
)

// TestChaos runs for CHAOS_TIME on several nodes, side by side. CHAOS_SEED repeats the choices, not their timing.
// The daemon comes from the package, or with CHAOS_INSTALL=chart from the Helm chart.
func TestChaos(t *testing.T) {
	duration, err := time.ParseDuration(cmp.Or(os.Getenv("CHAOS_TIME"), "40s"))
	if err != nil {
		t.Fatalf("CHAOS_TIME: %v: write it like 20m", err)
	}
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("CHAOS_SEED"), strconv.FormatUint(rand.Uint64(), 10)), 10, 64)
	if err != nil {
		t.Fatalf("CHAOS_SEED: %v: give a whole number", err)
	}
	install := cmp.Or(os.Getenv("CHAOS_INSTALL"), "package")
	if install != "package" && install != "chart" {
		t.Fatalf("CHAOS_INSTALL is %q: use package or chart", install)
	}
	t.Logf("CHAOS_SEED=%d", seed)
	for i, flavour := range flavours(t) {
		flavour.GPUs, flavour.Chart = wholeGPUs+1, install == "chart"
		t.Run(flavour.Cgroup+"-"+flavour.Allocator, func(t *testing.T) {
			t.Parallel()
			n := testnode.Start(t, flavour)
			splitLastGPU(n)
			buildImage(n)
			r := &run{T: t, node: n, checker: &checker{node: n}, random: rand.New(rand.NewPCG(seed, uint64(i))), counts: map[string]int{}}
			r.runFor(duration)
		})
	}
}

// flavours returns both cgroup versions with the allocator that CHAOS_ALLOCATOR names. By default it returns
// both with the device plugin and only one with DRA, since two cores carry three nodes.
func flavours(t *testing.T) []testnode.Flavour {
	with := func(allocator string) []testnode.Flavour {
		return []testnode.Flavour{{Cgroup: "v2", Allocator: allocator}, {Cgroup: "v1", Allocator: allocator}}
	}
	allocator := os.Getenv("CHAOS_ALLOCATOR")
	if allocator == "" {
		return append(with(testnode.DevicePlugin), with(testnode.DRA)[0])
	}
	if allocator != testnode.DevicePlugin && allocator != testnode.DRA {
		t.Fatalf("CHAOS_ALLOCATOR is %q: use %s or %s", allocator, testnode.DevicePlugin, testnode.DRA)
	}
	return with(allocator)
}

// run is the test on one node. The test's goroutine injects the faults, one after another.
type run struct {
	*testing.T
	node    *testnode.Node
	checker *checker
	random  *rand.Rand
	// operating is held for reading by each operation, and for writing during a check for leaks.
	operating                sync.RWMutex
	started, apiServerKilled time.Time

	mu     sync.Mutex
	counts map[string]int
	// longestWindow is the longest time for which a GPU stayed in use after its slave pod was force-deleted.
	longestWindow time.Duration
}

func (r *run) runFor(duration time.Duration) {
	r.started = time.Now()
	r.Cleanup(r.explainFailure)
	r.configure("self_service.namespaces=default", "self_service.default_ttl=10s", "self_service.queue_patience=2s", "self_service.resource=nvidia.com/gpu",
		"on_demand.oversubscription=4", "on_demand.wait=5s", "on_demand.release_after=2s", "on_demand.max_ttl=10s")
	for _, name := range notebooks() {
		r.startNotebook(name)
	}
	r.verifyChecker(testnode.GPUResource)
	r.verifyChecker(migResource)

	ctx, stop := context.WithTimeout(r.Context(), duration)
	var actors sync.WaitGroup
	defer actors.Wait()
	defer stop()
	actors.Go(func() { r.watch(ctx) })
	for range operators {
		random := rand.New(rand.NewPCG(r.random.Uint64(), 0))
		actors.Go(func() { r.operate(ctx, random) })
	}
	for faults := 1; ctx.Err() == nil && !r.Failed(); faults++ {
		r.injectFault()
		if faults%faultsPerLeakCheck == 0 {
			r.checkForLeaks()
		}
		pause(ctx, r.random, 2*time.Second)
	}
	stop()
	actors.Wait()

	r.checkForLeaks()
	r.node.Exec("kubectl", "annotate", "pods", "--all", "gpuhotplug.io/gpus-")
	r.node.Await("the node can be emptied", func() error { // The daemon may serve an annotation before it sees the removal.
		answer := r.node.Ctl("detach", "--all", "--force", "--grace", "0s")
		if s := r.checkForLeaks(); answer.Exit != 0 || !s.isEmpty() {
			return fmt.Errorf("after %v it has %+v", answer, s)
		}
		return nil
	})
	r.checkOnDemand()
	r.node.Await("no GPUAttachment, slave pod or claim is left", func() error {
		if left := r.node.Exec("kubectl", "get", "--output", "name", "--namespace", testnode.SlaveNamespace, "pods") +
			r.node.Exec("kubectl", "get", "--output", "name", "--all-namespaces", "gpuattachments,resourceclaims"); left != "" {
			return fmt.Errorf("there is %s", left)
		}
		return nil
	})
	r.checkAllDevicesAreFree()
	r.checkLog()
	r.report()
}

// checkAllDevicesAreFree runs an ordinary pod with every device. It would not start in time if one were still reserved or prepared.
func (r *run) checkAllDevicesAreFree() {
	r.node.RunPod(testnode.NewPod("all-devices", testnode.WithGPUs(wholeGPUs), func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Limits[migResource] = *resource.NewQuantity(migDevices, resource.DecimalSI)
	}))
}

// configure gives the daemon these settings, each written as KEY=VALUE, and the permissions for self-service.
func (r *run) configure(settings ...string) {
	var values []string
	var file strings.Builder
	for _, setting := range settings {
		key, value, _ := strings.Cut(setting, "=")
		values = append(values, "config."+setting)
		if _, err := strconv.Atoi(value); err != nil {
			value = strconv.Quote(value)
		}
		fmt.Fprintf(&file, "%s = %s\n", key, value)
	}
	if r.node.Chart {
		r.node.SetChart(values...)
	} else {
		r.node.Exec("gpuhotplugctl", "setup", "--kubeconfig", testnode.AdminKubeconfig, "--self-service")
		r.node.WriteFile("/etc/gpuhotplug/config.toml", file.String())
	}
	r.node.RestartDaemon()
	r.node.AwaitReady()
}

func (r *run) checkLog() {
	if crash := regexp.MustCompile(`(?m)^.*(panic|fatal error).*$`).FindString(r.node.Journal(r.started)); crash != "" {
		r.Errorf("the daemon crashed: %s", crash)
	}
}

// explainFailure logs what the daemon's journal cannot show, since the kubelet or the runtime may be why a pod is stuck.
func (r *run) explainFailure() {
	const script = `grep -rlx -e 1 -e FROZEN --include cgroup.freeze --include freezer.state /sys/fs/cgroup | sed 's/^/frozen: /'
		ps -e -o pid,ppid,stat,etimes,comm
		kubectl get pods,resourceclaims --all-namespaces --request-timeout 5s
		journalctl --no-pager --output cat --unit kubelet --unit containerd --unit nvidia-dra-driver --since -2min | grep -e '^E' -e level=error | tail -n 40`
	if r.Failed() {
		r.Log(r.node.Try("sh", "-c", script))
	}
}

// verifyChecker shows that the checker can fail, by removing a reservation while the daemon is stopped.
func (r *run) verifyChecker(name corev1.ResourceName) {
	var answer testnode.Answer
	// The scheduler and the kubelet learn of the MIG devices a moment after the Node lists them.
	r.node.Await("a notebook has "+string(name), func() error {
		if answer = r.node.Ctl("attach", "a", "--resource", string(name)); answer.Error != nil {
			return answer.Error
		}
		return nil
	})
	start := r.node.KillDaemon()
	r.node.ForceDeletePod(testnode.SlaveNamespace, answer.Attachments[0].SlavePod)
	r.node.Await("the checker sees a GPU without a reservation", func() error {
		if _, violations, err := r.checker.check(); len(violations) == 0 {
			return fmt.Errorf("it sees nothing wrong (error %w)", err)
		}
		return nil
	})
	start()
	r.awaitReserved()
}

func (r *run) watch(ctx context.Context) {
	for random := rand.New(rand.NewPCG(0, 0)); pause(ctx, random, 600*time.Millisecond); {
		s, violations, err := r.checker.check()
		if err != nil {
			r.count("snapshots that could not be taken")
			continue
		}
		r.count("snapshots")
		if len(s.opens) > 0 {
			r.count("snapshots with a GPU attached")
		}
		if len(s.opens[migParent]) > 0 {
			r.count("snapshots with a MIG device attached")
		}
		for _, violation := range violations {
			r.Errorf("VIOLATION at %s: %s", time.Now().Format(time.StampMilli), violation)
		}
	}
}

// checkForLeaks pauses the operators, and waits until every reservation is in use and every use is reserved.
func (r *run) checkForLeaks() (s snapshot) {
	r.operating.Lock()
	defer r.operating.Unlock()
	r.node.AwaitReady()
	r.node.Await("nothing is leaked", func() (err error) {
		var violations []string
		if s, violations, err = r.checker.check(); len(violations) > 0 {
			r.Fatalf("VIOLATION while the operators were paused: %q", violations)
		}
		return cmp.Or(err, s.leaks())
	})
	r.count("checks that found no leak")
	return s
}

// awaitReserved waits until every GPU in use is reserved, and returns when that became true. It wants three such
// snapshots in a row, because a slave pod that the daemon creates in search of one GPU can hold another for a moment.
func (r *run) awaitReserved() (since time.Time) {
	inARow := 0
	r.node.Await("every GPU in use is reserved", func() error {
		s, _, err := r.checker.check()
		if err != nil {
			return err
		}
		if uses := s.unreservedUses(nil); len(uses) > 0 {
			inARow = 0
			return fmt.Errorf("%q", uses)
		}
		if inARow++; inARow == 1 {
			since = time.Now()
		}
		if inARow < 3 {
			return errors.New("not for long enough")
		}
		return nil
	})
	return since
}

func (r *run) count(what string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.counts[what]++
}

func (r *run) report() {
	var table strings.Builder
	for _, what := range slices.Sorted(maps.Keys(r.counts)) {
		fmt.Fprintf(&table, "%6d  %s\n", r.counts[what], what)
	}
	r.Logf("longest use without a reservation after a force-delete: %v\n%s", r.longestWindow.Round(10*time.Millisecond), &table)
	if r.counts["snapshots"] == 0 {
		r.Error("the checker took no snapshot")
	}
}

// pause waits for a random time up to limit, and reports false once ctx has ended.
func pause(ctx context.Context, random *rand.Rand, limit time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(time.Duration(random.Int64N(int64(limit)))):
		return true
	}
}
