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

// This file asks the daemon, the API server and the kubelet who has which GPU.

// list returns the attachments, but for the resident's.
func (s *scene) list() ([]api.Attachment, error) {
	ctx, cancel := context.WithTimeout(context.Background(), testnode.Patience)
	defer cancel()
	result, err := s.Client().List(ctx, api.ListRequest{})
	return slices.DeleteFunc(result.Attachments, func(a api.Attachment) bool {
		return s.stage.resident != nil && a.PodUID == s.stage.resident.PodUID
	}), err
}

// books fails unless exactly these GPUs are attached and reserved, and no other slave pod exists.
func (s *scene) books(gpus ...api.Attachment) error {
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

// reserved fails unless the slave pods are exactly those of these attachments, and have their GPUs.
func (s *scene) reserved(gpus ...api.Attachment) error {
	if s.stage.resident != nil {
		gpus = append(slices.Clone(gpus), s.stage.resident.attachment)
	}
	var wantPods, wantBooks, gotPods, gotBooks []string
	for _, a := range gpus {
		if !slices.Contains(wantPods, a.SlavePod) {
			wantPods = append(wantPods, a.SlavePod)
		}
		wantBooks = append(wantBooks, a.GPU.UUID+" "+a.SlavePod)
	}
	pods, podsErr := s.Pods(testnode.SlaveNamespace)
	for _, pod := range pods {
		gotPods = append(gotPods, pod.Name)
	}
	allocations, booksErr := s.Allocations()
	for uuid, owners := range allocations {
		for _, owner := range owners {
			if slave, ok := strings.CutPrefix(owner, testnode.SlaveNamespace+"/"); ok {
				gotBooks = append(gotBooks, uuid+" "+slave)
			}
		}
	}
	return errors.Join(podsErr, booksErr, equal("slave pods", gotPods, wantPods), equal("the kubelet's books", gotBooks, wantBooks))
}

// wantOnly checks that the container has exactly these GPUs now, and that nothing else is attached or reserved.
func (s *scene) wantOnly(c testnode.Container, gpus ...api.Attachment) {
	s.Helper()
	s.must(errors.Join(s.books(gpus...), s.access(c, gpus...)))
}

// awaitOnly waits for what wantOnly checks.
func (s *scene) awaitOnly(c testnode.Container, gpus ...api.Attachment) time.Duration {
	s.Helper()
	return s.Await(fmt.Sprintf("%s has %d GPUs", c.Pod, len(gpus)), func() error {
		if err := s.books(gpus...); err != nil {
			return err
		}
		return s.access(c, gpus...)
	})
}

func (s *scene) awaitAllFree() time.Duration {
	s.Helper()
	return s.Await("nothing is attached or reserved", func() error { return s.books() })
}

// awaitState waits until the only attachment is in a state.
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

// ownGPUs returns the GPUs that the kubelet gave to the container's pod, with the minors that the driver has for them.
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

// inventory returns the GPUs as the stand-in driver has them.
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

// awaitSlaveRunning waits for what lets a slave pod put off an eviction, and outlive a restart of the kubelet.
func (s *scene) awaitSlaveRunning(a api.Attachment) {
	s.Helper()
	s.awaitPodStatus(testnode.SlaveNamespace, a.SlavePod, "runs", func(status corev1.PodStatus) bool { return status.Phase == corev1.PodRunning })
}

// pendingRival creates a pod that asks for every free GPU, and waits until the scheduler has turned it away.
func (s *scene) pendingRival() *corev1.Pod {
	s.Helper()
	rival := s.create("rival", testnode.WithGPUs(free))
	s.awaitPodStatus(rival.Namespace, rival.Name, "lacks GPUs", lacksGPUs)
	return rival
}

func lacksGPUs(status corev1.PodStatus) bool {
	return slices.ContainsFunc(status.Conditions, func(c corev1.PodCondition) bool {
		return strings.Contains(c.Message, "Insufficient "+string(testnode.GPUResource))
	})
}

// awaitEvent waits for a Kubernetes event on the container's pod whose message has the phrase.
func (s *scene) awaitEvent(c testnode.Container, reason, phrase string) {
	s.Helper()
	path := fmt.Sprintf("/api/v1/namespaces/%s/events?fieldSelector=involvedObject.uid=%s,reason=%s", c.Namespace, c.PodUID, reason)
	s.Await(c.Pod+" has the event "+reason, func() error {
		var events corev1.EventList
		err := s.API(http.MethodGet, path, nil, &events)
		if err == nil && !slices.ContainsFunc(events.Items, func(e corev1.Event) bool { return strings.Contains(e.Message, phrase) }) {
			err = fmt.Errorf("none of %d says %q", len(events.Items), phrase)
		}
		return err
	})
}
