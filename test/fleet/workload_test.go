//go:build bench

package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

const (
	// churnRate is how many GPUs are attached and detached in a second. It is the same at every size, so that costs can be compared.
	churnRate = 2
	// holdTime is how long the churn keeps a GPU attached.
	holdTime = time.Second
	// pause separates two timed operations, so that the Events and status updates of one do not slow the next.
	pause = 100 * time.Millisecond
	// waitingShare is the share of nodes on which a request waits.
	waitingShare = 0.1
)

func (f *fleet) rest() string {
	time.Sleep(f.window)
	return ""
}

// timings are the attaches and detaches at one size of the cluster.
type timings struct {
	nodes int
	// bindings says how self-service is granted.
	bindings       string
	attach, detach series
	// otherCores is the CPU that the rest of the machine used meanwhile.
	otherCores float64
}

// timeAttaches attaches and detaches one GPU at a time on random nodes, as a request on the daemon's socket does.
func (f *fleet) timeAttaches(bindings string) timings {
	result, before := timings{nodes: len(f.nodes), bindings: bindings}, f.readCPU()
	timed := func(call func() (api.Result, error)) (api.Attachment, time.Duration) {
		time.Sleep(pause)
		start := time.Now()
		got, err := call()
		took := time.Since(start)
		if err != nil || len(got.Attachments) != 1 {
			f.t.Fatalf("got %v and the error %v, and want one attachment", got.Attachments, err)
		}
		return got.Attachments[0], took
	}
	for range f.rounds {
		n := f.nodes[rand.IntN(len(f.nodes))]
		attached, attach := timed(func() (api.Result, error) {
			return n.daemon.manager.Attach(f.t.Context(), api.AttachRequest{Namespace: n.team, Pod: n.notebook()})
		})
		_, detach := timed(func() (api.Result, error) {
			return n.daemon.manager.Detach(f.t.Context(), api.DetachRequest{IDs: []string{attached.ID}})
		})
		result.attach, result.detach = append(result.attach, attach), append(result.detach, detach)
	}
	result.otherCores = f.readCPU().coresSince(before)[otherWork]
	return result
}

// churn has the notebooks of nodes ask for a second GPU by annotation, and give it back. It keeps its rate however slow the cluster is,
// as long as some node is idle.
func (f *fleet) churn(nodes []*node) string {
	idle := make(chan *node, len(nodes))
	for _, i := range rand.Perm(len(nodes)) {
		idle <- nodes[i]
	}
	took := make(series, int(f.window.Seconds()*churnRate))
	group, ctx := errgroup.WithContext(f.t.Context())
	start := time.Now()
	for i := range took {
		due := start.Add(time.Duration(i) * time.Second / churnRate)
		time.Sleep(time.Until(due))
		n := <-idle
		group.Go(func() error {
			defer func() { idle <- n }()
			if err := f.scale(ctx, n, 2); err != nil {
				return err
			}
			took[i] = time.Since(due)
			time.Sleep(holdTime)
			return f.scale(ctx, n, 1)
		})
	}
	testenv.Must(f.t, group.Wait())
	return fmt.Sprintf("%d attaches by annotation: median %s, slowest %s", len(took), milliseconds(took.quantile(0.5)), milliseconds(took.quantile(1)))
}

// startWaiting fills some nodes with a batch job, and has their notebooks wait for a second GPU. It returns the other nodes,
// and a function that ends the jobs, sees the requests served, and gives those GPUs back.
func (f *fleet) startWaiting() (others []*node, serve func()) {
	split := int(float64(len(f.nodes)) * waitingShare)
	full := f.nodes[:split]
	forEach(f.t, full, workers, func(ctx context.Context, n *node) error {
		if err := f.createPod(ctx, n, n.batchJob(), gpusPerNode-1); err != nil {
			return err
		}
		if err := poll(ctx, pause, func() error {
			if !slices.ContainsFunc(n.kubelet.admitted(), func(pod admittedPod) bool { return pod.target.Pod == n.batchJob() }) {
				return errors.New("the batch job has not started")
			}
			return nil
		}); err != nil {
			return err
		}
		if err := f.annotate(ctx, n, 2); err != nil {
			return err
		}
		return poll(ctx, pause, func() error {
			slaves, err := n.daemon.pool.CachedSlaves()
			for _, slave := range slaves {
				if slave.Placeholder && slave.Unschedulable != "" {
					return nil
				}
			}
			return cmp.Or(err, errors.New("no placeholder is pending"))
		})
	})
	return f.nodes[split:], func() {
		forEach(f.t, full, workers, func(ctx context.Context, n *node) error {
			if err := f.admin.Delete(ctx, inNamespace(n.team, "pods", n.batchJob()), metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}); err != nil {
				return err
			}
			if err := n.awaitAttached(ctx, 2); err != nil {
				return err
			}
			return f.scale(ctx, n, 1)
		})
		f.checkSteadyState()
	}
}
