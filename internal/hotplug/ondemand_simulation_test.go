package hotplug

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

var updateTable = flag.Bool("update-table", false, "run the whole simulation, and rewrite its table in docs/on-demand.md")

const (
	simulatedGPUs = 4
	meanProgram   = time.Minute
)

// workload has, for each user, the times between programs and the programs' lengths.
type workload [][]struct{ pause, length time.Duration }

// newWorkload draws exponential times, so that a user who never waits has a GPU for percent of the time.
func newWorkload(oversubscription, percent, programs int) workload {
	random := rand.New(rand.NewPCG(1, 1))
	draw := func(mean time.Duration) time.Duration { return time.Duration(random.ExpFloat64() * float64(mean)) }
	users := make(workload, oversubscription*simulatedGPUs)
	for u := range users {
		users[u] = make([]struct{ pause, length time.Duration }, 2*programs/len(users)) // so that no user runs out before the end
		for i := range users[u] {
			users[u][i].pause, users[u][i].length = draw(meanProgram*time.Duration(100-percent)/time.Duration(percent)), draw(meanProgram)
		}
	}
	return users
}

// simulate returns how long the first programs wait at their first CUDA call.
func (n *podNode) simulate(users workload, programs int) (waits []time.Duration) {
	var running sync.WaitGroup
	var starts []func()
	enough := make(chan struct{})
	sleep := func(d time.Duration) bool {
		select {
		case <-enough:
			return false
		case <-time.After(d):
			return true
		}
	}
	for u, turns := range users {
		c := n.podIn(fmt.Sprint("user-", u), fmt.Sprint("notebook-", u))
		starts = append(starts, func() {
			for i := 0; i < len(turns) && sleep(turns[i].pause); i++ {
				start, p := time.Now(), n.connect(c, useRequest(1, 24*time.Hour), true)
				<-p.answered
				n.mu.Lock()
				if len(p.procs) != 1 {
					n.test.Errorf("%v has opened %d GPUs: %v", c, len(p.procs), p.err)
				}
				if n.events = nil; len(waits) < programs {
					if waits = append(waits, time.Since(start)); len(waits) == programs {
						close(enough)
					}
				}
				n.mu.Unlock()
				sleep(turns[i].length)
				p.end()
			}
		})
	}
	for _, start := range starts {
		running.Go(start)
	}
	running.Wait()
	return waits
}

// idealWaits is simulate for a queue that serves in the order of arrival, and loses no time.
func idealWaits(users workload, programs int) (waits []time.Duration) {
	const never = time.Duration(1<<63 - 1)
	freeAt, arrivals, turn := make([]time.Duration, simulatedGPUs), make([]time.Duration, len(users)), make([]int, len(users))
	for u := range users {
		arrivals[u] = users[u][0].pause
	}
	for len(waits) < programs {
		u, gpu := slices.Index(arrivals, slices.Min(arrivals)), slices.Index(freeAt, slices.Min(freeAt))
		start := max(arrivals[u], freeAt[gpu])
		waits, freeAt[gpu] = append(waits, start-arrivals[u]), start+users[u][turn[u]].length
		if turn[u]++; turn[u] < len(users[u]) {
			arrivals[u] = freeAt[gpu] + users[u][turn[u]].pause
		} else {
			arrivals[u] = never
		}
	}
	return waits
}

func mean(waits []time.Duration) (sum time.Duration) {
	for _, wait := range waits {
		sum += wait
	}
	return sum / time.Duration(len(waits))
}

// simulateCell returns the sorted waits of the real queue, and checks them against the ideal queue's.
func simulateCell(t *testing.T, oversubscription, percent, programs int) (waits []time.Duration) {
	onDemand(t, fmt.Sprintf("oversubscription %d, %d percent", oversubscription, percent), func(t *testing.T, n *podNode) {
		users := newWorkload(oversubscription, percent, programs)
		waits = n.simulate(users, programs)
		if got, ideal := mean(waits), mean(idealWaits(users, programs)); (got - ideal).Abs() > 100*time.Millisecond {
			t.Errorf("the mean wait is %v, and %v in an ideal queue", got, ideal)
		}
	})
	slices.Sort(waits)
	return waits
}

// TestOversubscription runs users' programs on the real queue. With -update-table it also makes the table for administrators.
func TestOversubscription(t *testing.T) {
	if waits := simulateCell(t, 4, 25, 60); t.Failed() || mean(waits) < time.Second {
		t.Fatalf("the waits are %v, and the test needs some that are long", waits)
	}
	if !*updateTable {
		return
	}
	const programs, page = 2000, "../../docs/on-demand.md"
	table := "| A user's time on the GPU | `oversubscription = 2` | `4` | `8` |\n|---|---|---|---|\n"
	for _, percent := range []int{5, 10, 25, 50} {
		table += fmt.Sprintf("| %d%% |", percent)
		for _, oversubscription := range []int{2, 4, 8} {
			if oversubscription*percent > 100 {
				table += " overloaded |"
				continue
			}
			waits := simulateCell(t, oversubscription, percent, programs)
			atOnce, _ := slices.BinarySearch(waits, time.Second)
			table += fmt.Sprintf(" %.0f%% / %.0f s / %.0f s |", 100*float64(programs-atOnce)/programs, mean(waits).Seconds(), waits[programs*95/100].Seconds())
		}
		table += "\n"
	}
	t.Log("\n" + table)
	text, err := os.ReadFile(page)
	old := regexp.MustCompile(`(?m)^\| A user's time on the GPU .*\n(\|.*\n)+`)
	if err != nil || !old.Match(text) || t.Failed() {
		t.Fatalf("%s is unchanged, since it lacks the table or the simulation has failed (error %v)", page, err)
	}
	if err := os.WriteFile(page, old.ReplaceAllLiteral(text, []byte(table)), 0o644); err != nil {
		t.Fatal(err)
	}
}

// TestHandovers shows that a GPU passes from one program to the next without waiting for a poll, also when handovers overlap.
func TestHandovers(t *testing.T) {
	// The calls of one handover take about 100 ms here.
	const programs, allowance = 100, 115 * time.Millisecond
	onDemand(t, "16 users on 4 GPUs", func(t *testing.T, n *podNode) {
		n.change(func() {
			n.scheduling, n.kubeletLag = 50*time.Millisecond, 20*time.Millisecond
			n.slow[apiServer], n.slow[kubelet] = 5*time.Millisecond, 2*time.Millisecond
		})
		users, slowed := newWorkload(4, 99, programs), newWorkload(4, 99, programs)
		for u := range users {
			for i := range users[u] {
				users[u][i].length = 2*time.Second + users[u][i].length/600
				slowed[u][i].length = users[u][i].length + allowance
			}
		}
		attaches := 0
		n.change(func() {
			record := n.onEvent
			n.onEvent = func(e target.Event) {
				if record(e); e.Reason == "GPUAttached" {
					attaches++
				}
			}
		})
		got, ideal, limit := mean(n.simulate(users, programs)), mean(idealWaits(users, programs)), mean(idealWaits(slowed, programs))+allowance
		// A request reads its pod when it arrives, and again before each attempt.
		if n.podReads > 2*attaches {
			t.Errorf("%d attaches have read a pod %d times", attaches, n.podReads)
		}
		if got > limit {
			t.Errorf("the mean wait is %v: it would be %v if a handover took no time, and %v if it took %v", got, ideal, limit, allowance)
		}
	})
}
