package e2e

import (
	"errors"
	"path"
	"regexp"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// tenures has, for each GPU, the pods that were seen able to open it, in their order.
type tenures map[string][]string

// look asks the kernel, one container after the other. A pod gets a GPU only once in the day,
// so one that is seen on a GPU again after another has shared it with that one.
func (t tenures) look(s *scene, containers []testnode.Container) {
	s.Helper()
	for _, c := range containers {
		for _, match := range regexp.MustCompile(`(?m)^(nvidia\d+) allowed$`).FindAllStringSubmatch(s.Probe(c, "scan"), -1) {
			gpu := match[1]
			if t[gpu] = slices.Compact(append(t[gpu], c.Pod)); slices.Index(t[gpu], c.Pod) < len(t[gpu])-1 {
				s.Fatalf("%s has two owners: %v", gpu, t[gpu])
			}
		}
	}
}

// Six notebooks share the two GPUs that an ordinary job leaves, and a second job wants one of those.
func dayInSmall(s *scene) {
	ml := s.tenant("ml")
	job := s.create("job", testnode.WithGPUs(free-2))
	for range 6 {
		s.create("notebook", ml)
	}
	var everyone []testnode.Container
	for _, pod := range s.created {
		everyone = append(everyone, s.AwaitPod(pod))
	}
	notebooks, seen := everyone[1:], tenures{}
	sleeper, second := notebooks[0], notebooks[1]

	// The first two start on long leases, so that the others are sure to find a queue.
	s.ask(sleeper, "gpus=1")
	s.ask(second, "gpus=1")
	slept := device(s.awaitGPUCount(sleeper, 1)[0])
	s.awaitGPUCount(second, 1)
	h := s.hold(sleeper, "hold", slept)
	for i, terms := range [][]string{{"ttl=3s"}, {"idle=2s"}, {"ttl=4s", "idle=2s"}, {"idle=2s"}} {
		s.ask(notebooks[2+i], append(terms, "gpus=1")...)
		s.awaitQueue(notebooks[2 : 3+i]...)
	}
	seen.look(s, everyone)
	s.ask(sleeper, "request-id=evening", "ttl=5s", "idle=1s") // which its holder keeps from being idle
	s.ask(second, "request-id=evening", "idle=2s")
	late := s.create("job", testnode.WithGPUs(1))

	lateRuns := false
	watchUntil := func(what string, done func() bool) {
		s.Await(what, func() error {
			if !lateRuns && slices.ContainsFunc(s.Containers(), func(c testnode.Container) bool { return c.Pod == late.Name }) {
				lateRuns, everyone = true, append(everyone, s.AwaitPod(late))
			}
			if seen.look(s, everyone); len(seen[path.Base(slept)]) > 1 {
				s.wantEnded(h)
			}
			if !done() {
				return errors.New("not yet")
			}
			return nil
		})
	}
	for _, c := range notebooks {
		watchUntil(c.Pod+" has had its turn", func() bool { return len(s.toldTo(c, "GPUDetached")) > 0 })
	}
	watchUntil("the second job runs", func() bool { return lateRuns })
	s.awaitAllFree()
	seen.look(s, everyone)
	s.Logf("the GPUs' owners: %v", seen)

	s.wantEnded(h)
	s.awaitEvent(sleeper, "GPULeaseEnded", "")
	s.awaitQueue()
	owned, place := map[string]int{}, map[string]int{}
	for i, c := range notebooks {
		place[c.Pod] = i
	}
	for _, owners := range seen {
		owned[owners[len(owners)-1]]++
	}
	if owned[job.Name] != free-2 || owned[late.Name] != 1 {
		s.Errorf("the jobs do not have their GPUs: %v", seen)
	}
	for gpu, owners := range seen {
		turns := slices.DeleteFunc(slices.Clone(owners), func(pod string) bool { return pod == job.Name || pod == late.Name })
		if !slices.IsSortedFunc(turns, func(a, b string) int { return place[a] - place[b] }) {
			s.Errorf("%s did not go by the queue: %v", gpu, owners)
		}
	}
	for _, c := range notebooks {
		if told := s.toldTo(c, "GPUAttached"); len(told) != 1 {
			s.Errorf("%s was not served exactly once: %q", c.Pod, told)
		}
	}
	for _, c := range everyone {
		if now := s.container(c, c.Name); now != c {
			s.Errorf("%+v has restarted as %+v", c, now)
		}
	}
}
