package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	resourcev1 "k8s.io/api/resource/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// These tests cover what exists only with DRA. dra_suite_test.go runs the other scenarios on such a node.

func TestDRAFaults(t *testing.T) {
	plan{
		flavour: testnode.Flavour{Allocator: testnode.DRA},
		shared: []scenario{
			detachedGPUStartsTheNextPodAtOnce,
			deletedClaimStillReserves,
			claimThatIsReallyGoneIsReplaced,
			attachWaitsForAForceDeletedPodsGPU,
			killBetweenThePodAndItsClaim,
			driverRestartDisturbsNothing,
			driverIsDownDuringAttachAndDetach,
			resourceSliceDisappears,
			newDaemonRestoresGPUsWithoutASlice,
			preparingFailsOrIsSlow,
		},
	}.run(t)
}

func TestDRAClasses(t *testing.T) {
	plan{
		flavour: testnode.Flavour{Allocator: testnode.DRA},
		shared: []scenario{
			chosenGPUIsOneClaim,
			requestAndSettingChooseTheClass,
			waitingForAClassHoldsUpNobody,
			sharingModesAreRefused,
			podsWithClaimsAreNeverBlamed,
			containersDivideAClaimByRequest,
			nothingIsPreemptedForAClaim,
			oldSetupIsNamedAsTheCause,
		},
		alone: []scenario{staticMIGDevicesAreClaimed},
	}.run(t)
}

func TestMovingToDRA(t *testing.T) {
	plan{alone: []scenario{
		claimWinsAGPUWhileTheDaemonIsDown,
		bothOfferingGPUsIsRefused,
		oneInstallServesBothKindsOfNode,
		nodeMovesToDRAAndBackWithGPUsInUse, // last, because it leaves claims prepared in the stopped driver
	}}.run(t)
}

// claimOf returns the claim of an attachment's slave pod.
func (s *scene) claimOf(a api.Attachment) resourcev1.ResourceClaim {
	s.Helper()
	claims := s.SlaveClaims()
	i := slices.IndexFunc(claims, func(c resourcev1.ResourceClaim) bool { return strings.HasPrefix(c.Name, a.SlavePod+".") })
	if i < 0 {
		s.Fatalf("slave pod %s has no claim", a.SlavePod)
	}
	return claims[i]
}

func (s *scene) wantClass(a api.Attachment, want string) {
	s.Helper()
	if got := s.claimOf(a).Spec.Devices.Requests[0].Exactly.DeviceClassName; got != want {
		s.Errorf("the claim has the class %s, want %s", got, want)
	}
}

// wantNextPodUnstalled checks that the GPUs of a running pod were prepared at the first attempt, and that no claim has leaked. It deletes the pod.
func (s *scene) wantNextPodUnstalled(pod testnode.Container) {
	s.Helper()
	if events := s.Exec("kubectl", "get", "events", "-o", "name", "--field-selector", "reason=FailedPrepareDynamicResources,involvedObject.uid="+pod.PodUID); events != "" {
		s.Errorf("the kubelet failed to prepare the GPUs of %s: %s", pod.Pod, events)
	}
	s.Await("only the slave pods' claims are left", func() error {
		if claims, pods := len(s.SlaveClaims()), len(s.SlavePods()); claims != pods {
			return fmt.Errorf("there are %d claims and %d slave pods", claims, pods)
		}
		return nil
	})
	s.DiscardPod(pod.Namespace, pod.Pod)
}

func (s *scene) wantAllGPUsUsable() {
	s.Helper()
	s.awaitAllFree()
	s.wantNextPodUnstalled(s.pod("next", testnode.WithGPUs(free)))
}

// createDRAObject creates an object from its spec in JSON, and deletes it when the scenario ends.
func (s *scene) createDRAObject(collection, name, spec string) (remove func()) {
	s.Helper()
	s.must(s.API(http.MethodPost, testnode.DRAPath+"/"+collection, map[string]any{"metadata": map[string]string{"name": name}, "spec": json.RawMessage(spec)}, nil))
	return s.untilEnd(func() { s.must(s.API(http.MethodDelete, testnode.DRAPath+"/"+collection+"/"+name, nil, nil)) })
}
