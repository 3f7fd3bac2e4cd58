package e2e

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// This file checks who has which GPU according to the daemon, the API server and the kubelet.

// list returns all attachments except that of the resident pod.
func (s *scene) list() ([]api.Attachment, error) {
	ctx, cancel := context.WithTimeout(context.Background(), testnode.Patience)
	defer cancel()
	result, err := s.Client().List(ctx, api.ListRequest{})
	return slices.DeleteFunc(result.Attachments, func(a api.Attachment) bool {
		return s.stage.resident != nil && a.PodUID == s.stage.resident.PodUID
	}), err
}

// accounting returns an error unless exactly these GPUs are attached and reserved, and no other slave pod exists.
func (s *scene) accounting(gpus ...api.Attachment) error {
	listed, err := s.list()
	if err != nil {
		return err
	}
	for _, a := range listed {
		if a.State != api.StateAttached {
			return fmt.Errorf("%s in %s is %s", a.GPU.UUID, a.Pod, a.State)
		}
	}
	return errors.Join(equal("attachments", uuids(listed), uuids(gpus)), s.reserved(listed...))
}

// reserved returns an error unless exactly the slave pods of these attachments exist, and the kubelet has allocated the
// right GPUs to them. It ignores placeholders, which may hold a GPU for a request that waits.
func (s *scene) reserved(gpus ...api.Attachment) error {
	if s.stage.resident != nil {
		gpus = append(slices.Clone(gpus), s.stage.resident.attachment)
	}
	var wantPods, wantAllocations, gotPods, gotAllocations []string
	for _, a := range gpus {
		if !slices.Contains(wantPods, a.SlavePod) {
			wantPods = append(wantPods, a.SlavePod)
		}
		wantAllocations = append(wantAllocations, a.GPU.UUID+" "+a.SlavePod)
	}
	pods, podsErr := s.Pods(testnode.SlaveNamespace)
	var placeholders []string
	for _, pod := range pods {
		if isPlaceholder(pod) {
			placeholders = append(placeholders, pod.Name)
		} else {
			gotPods = append(gotPods, pod.Name)
		}
	}
	allocations, allocationsErr := s.Allocations()
	for uuid, owners := range allocations {
		for _, owner := range owners {
			if slave, ok := strings.CutPrefix(owner, testnode.SlaveNamespace+"/"); ok && !slices.Contains(placeholders, slave) {
				gotAllocations = append(gotAllocations, uuid+" "+slave)
			}
		}
	}
	return errors.Join(podsErr, allocationsErr, equal("slave pods", gotPods, wantPods), equal("the kubelet's allocations", gotAllocations, wantAllocations))
}

// wantOnly checks that the container has exactly these GPUs now, and that nothing else is attached or reserved.
func (s *scene) wantOnly(c testnode.Container, gpus ...api.Attachment) {
	s.Helper()
	s.must(errors.Join(s.accounting(gpus...), s.access(c, gpus...)))
}

// awaitOnly waits until the conditions of wantOnly hold.
func (s *scene) awaitOnly(c testnode.Container, gpus ...api.Attachment) time.Duration {
	s.Helper()
	return s.Await(fmt.Sprintf("%s has %d GPUs", c.Pod, len(gpus)), func() error {
		if err := s.accounting(gpus...); err != nil {
			return err
		}
		return s.access(c, gpus...)
	})
}

func (s *scene) awaitAllFree() time.Duration {
	s.Helper()
	return s.Await("nothing is attached or reserved", func() error { return s.accounting() })
}

// awaitState waits until there is exactly one attachment, and it is in the given state.
func (s *scene) awaitState(state api.AttachmentState) {
	s.Helper()
	s.Await("the attachment is "+string(state), func() error {
		listed, err := s.list()
		if err == nil && (len(listed) != 1 || listed[0].State != state) {
			err = fmt.Errorf("got %+v", listed)
		}
		return err
	})
}

// ownGPUs returns the GPUs that the kubelet has allocated to the container's pod, with the driver's minor numbers.
func (s *scene) ownGPUs(c testnode.Container) (own []api.Attachment) {
	s.Helper()
	var allocations map[string][]string
	s.Await("the kubelet answers", func() (err error) {
		allocations, err = s.Allocations()
		return err
	})
	for _, gpu := range s.inventory() {
		if slices.Contains(allocations[gpu.UUID], c.Target()) {
			own = append(own, api.Attachment{GPU: gpu})
		}
	}
	return own
}

// inventory returns the GPUs of the stand-in driver.
func (s *scene) inventory() (gpus []api.GPU) {
	s.Helper()
	for index, line := range lines(s.Exec("cat", standIn+"gpus")) {
		gpu := api.GPU{Index: index, Name: strings.SplitN(line, " ", 4)[3]}
		_, err := fmt.Sscan(line, &gpu.UUID, &gpu.Minor, &gpu.BusID)
		s.must(err)
		gpus = append(gpus, gpu)
	}
	return gpus
}

func (s *scene) awaitPodStatus(namespace, name, what string, ok func(corev1.PodStatus) bool) {
	s.Helper()
	s.Await("pod "+name+" "+what, func() error {
		pod, err := s.Pod(namespace, name)
		if err == nil && !ok(pod.Status) {
			err = fmt.Errorf("its status is %+v", pod.Status)
		}
		return err
	})
}

// awaitSlaveRunning waits until the slave pod is Running. Only a running slave pod can delay its eviction and survive a
// restart of the kubelet.
func (s *scene) awaitSlaveRunning(a api.Attachment) {
	s.Helper()
	s.awaitPodStatus(testnode.SlaveNamespace, a.SlavePod, "runs", func(status corev1.PodStatus) bool { return status.Phase == corev1.PodRunning })
}

// pendingRival creates a pod that requests all GPUs but the resident pod's, and waits until the scheduler finds it
// unschedulable.
func (s *scene) pendingRival() *corev1.Pod {
	s.Helper()
	competitor := s.create("competitor", testnode.WithGPUs(free))
	s.awaitPodStatus(competitor.Namespace, competitor.Name, "lacks GPUs", lacksGPUs)
	return competitor
}

// lacksGPUs reports whether the scheduler has refused a pod for its GPU limit or for its claims.
func lacksGPUs(status corev1.PodStatus) bool {
	return slices.ContainsFunc(status.Conditions, func(c corev1.PodCondition) bool {
		return strings.Contains(c.Message, "Insufficient "+string(testnode.GPUResource)) || strings.Contains(c.Message, "cannot allocate all claims")
	})
}

// awaitEvent waits until the container's pod has an Event with this reason whose message contains the phrase.
func (s *scene) awaitEvent(c testnode.Container, reason, phrase string) {
	s.Helper()
	path := fmt.Sprintf("/api/v1/namespaces/%s/events?fieldSelector=involvedObject.uid=%s,reason=%s", c.Namespace, c.PodUID, reason)
	s.Await(c.Pod+" has the event "+reason, func() error {
		var events corev1.EventList
		err := s.API(http.MethodGet, path, nil, &events)
		if err == nil && !slices.ContainsFunc(events.Items, func(e corev1.Event) bool { return strings.Contains(e.Message, phrase) }) {
			err = fmt.Errorf("none of its %d Events contains %q", len(events.Items), phrase)
		}
		return err
	})
}
