package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

func TestSelfService(t *testing.T) {
	plan{
		shared: []scenario{
			selfServiceReportsAMissingPermission,
			annotationScalesBesideAnOperator,
			invalidAnnotationsLeaveGPUsAttached,
			annotationWaitsForHolders,
			detachedAnnotationRequestNeedsANewRequestID,
			largeAnnotationRequestStopsBlockingTheQueue,
			namespaceAtItsCapWaits,
			changingTheContainerAddsNoGPUs,
			unlabelledNamespaceMayOnlyReturnGPUs,
			annotationIsRemovedWhileTheDaemonIsDown,
			reloadKeepsTheQueueAndSubscribers,
			reloadChangesTheCapsOfWaitingRequests,
			reloadTurnsFeaturesOffAndOn,
			reloadRejectsABadFileAndNamesRestartKeys,
			serviceRequestsAGPUForItsUser,
			notebooksAndJobsTakeTurns,
			pluginAttachesRenewsAndDetaches,
			pluginReturnsRefusalsAndLeavesNoRequest,
			pluginWaitsAndIsInterrupted,
			pluginStopsAtAQuota,
			pluginExplainsAnEndedLease,
			pluginGivesUpOnASilentNode,
		},
		alone: []scenario{annotationIsServedAgainAfterAReboot},
	}.run(t)
}

const selfServiceConfig = `[self_service]
namespaces = ["ml", "jhub"]
namespace_selector = "team=research"
max_gpus_per_namespace_per_node = 3
queue_patience = "2s"
`

func (s *scene) selfServiceIsConfigured() bool {
	text, _ := os.ReadFile(s.Path(packagedConfig)) // a missing file means not configured
	return string(text) == selfServiceConfig
}

func (s *scene) configureSelfService() { s.reloadConfig(selfServiceConfig) }

func (s *scene) permitSelfService() {
	s.Exec("gpuhotplugctl", "setup", "--kubeconfig", testnode.AdminKubeconfig, "--self-service")
	s.AwaitReady()
}

// tenant enables self-service for the rest of the test and creates the namespace. It returns a pod edit that puts a pod
// into that namespace.
func (s *scene) tenant(namespace string) func(*corev1.Pod) {
	s.Helper()
	if !s.selfServiceIsConfigured() {
		s.configureSelfService()
		s.permitSelfService()
	}
	path := "/api/v1/namespaces/" + namespace
	if errors.Is(s.API(http.MethodGet, path, nil, nil), testnode.ErrNotFound) {
		s.must(s.API(http.MethodPost, "/api/v1/namespaces", map[string]any{"metadata": map[string]string{"name": namespace}}, nil))
	}
	s.Await(namespace+" can have pods", func() error { return s.API(http.MethodGet, path+"/serviceaccounts/default", nil, nil) })
	return func(pod *corev1.Pod) { pod.Namespace = namespace }
}

// asking returns a pod edit that sets annotations, given as KEY=VALUE without the gpuhotplug.io/ prefix.
func asking(annotations ...string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		pod.Annotations = map[string]string{}
		for _, annotation := range annotations {
			key, value, _ := strings.Cut(annotation, "=")
			pod.Annotations["gpuhotplug.io/"+key] = value
		}
	}
}

// ask changes the annotations of a running pod. A KEY without a value removes that annotation.
func (s *scene) ask(c testnode.Container, annotations ...string) {
	s.Helper()
	patch := map[string]*string{}
	for _, annotation := range annotations {
		key, value, set := strings.Cut(annotation, "=")
		if patch["gpuhotplug.io/"+key] = nil; set {
			patch["gpuhotplug.io/"+key] = &value
		}
	}
	s.must(s.API(http.MethodPatch, testnode.PodPath(c.Namespace, c.Pod), map[string]any{"metadata": map[string]any{"annotations": patch}}, nil))
}

// awaitGPUCount waits until the container has this many hot-plugged GPUs, and can open exactly those.
func (s *scene) awaitGPUCount(c testnode.Container, want int) (got []api.Attachment) {
	s.Helper()
	s.Await(fmt.Sprintf("%s/%s has %d GPUs", c.Pod, c.Name, want), func() (err error) {
		if got, err = s.list(); err != nil {
			return err
		}
		got = slices.DeleteFunc(got, func(a api.Attachment) bool { return a.PodUID != c.PodUID || a.Container != c.Name })
		if len(got) != want || slices.ContainsFunc(got, func(a api.Attachment) bool { return a.State != api.StateAttached }) {
			return fmt.Errorf("got %+v", got)
		}
		return s.access(c, got...)
	})
	return got
}

// giveBack removes the gpus annotation from these pods, and waits until nothing is attached.
func (s *scene) giveBack(containers ...testnode.Container) {
	s.Helper()
	for _, c := range containers {
		s.ask(c, "gpus")
	}
	s.awaitAllFree()
}

// toldTo returns the messages of the pod's Events with this reason.
func (s *scene) toldTo(c testnode.Container, reason string) (messages []string) {
	s.Helper()
	var events corev1.EventList
	s.must(s.API(http.MethodGet, fmt.Sprintf("/api/v1/namespaces/%s/events?fieldSelector=involvedObject.uid=%s,reason=%s", c.Namespace, c.PodUID, reason), nil, &events))
	for _, e := range events.Items {
		messages = append(messages, e.Message)
	}
	return messages
}
