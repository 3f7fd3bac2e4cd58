package reserve

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve/dra"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestEachClaimNamesTheFreeDevicesThatWouldDo(t *testing.T) {
	for name, tc := range map[string]struct {
		gang string
		// wants has the IDs that each want accepts. An ID is one letter.
		wants      []string
		free, want string
	}{
		"any two":                     {"", []string{"abc", "abc"}, "abc", "[{1  [a b c]} {1  [a b c]}]"},
		"chosen devices":              {"", []string{"c", "a"}, "abc", "[{1  [c]} {1  [a]}]"},
		"one device is not free":      {"", []string{"z", "a"}, "ab", "[{1  [a]}]"},
		"a gang that avoids a device": {"g", []string{"bcz", "bcz"}, "abc", "[{2  [b c]}]"},
		"what is free of a gang":      {"g", []string{"a", "z", "c"}, "abc", "[{2  [a c]}]"},
		"a gang with nothing free":    {"g", []string{"z"}, "abc", "[]"},
	} {
		req := Request{Spec: Spec{Gang: tc.gang}, Free: strings.Split(tc.free, "")}
		for _, accepted := range tc.wants {
			req.Wants = append(req.Wants, func(id string) bool { return strings.Contains(accepted, id) })
		}
		if got := fmt.Sprint(selectionsFor(req)); got != tc.want {
			t.Errorf("%s: got %s, want %s", name, got, tc.want)
		}
	}
}

func TestTheKindOfNodeIsDetected(t *testing.T) {
	c := newCluster(t)
	pool := c.start()
	usePlugin := func(use bool) { c.change(func() { c.noPlugin = !use }) }
	wantKind := func(class string) []Device {
		t.Helper()
		devices, err := pool.Allocatable(t.Context())
		if got := pool.DeviceClass(spec); err != nil || got != class || pool.CanPreempt() != (class == "") {
			t.Errorf("the class is %q, %v, want %q", got, err, class)
		}
		return devices
	}
	wantRefusal := func(kind api.Kind, text, lastClass string) {
		t.Helper()
		_, err := pool.Allocatable(t.Context())
		if testenv.WantError(t, err, kind, text); pool.DeviceClass(spec) != lastClass {
			t.Errorf("the class has changed to %q", pool.DeviceClass(spec))
		}
	}
	wantKind("")
	usePlugin(false)
	wantRefusal(api.ErrUnavailable, "device plugin or DRA driver", "")
	usePlugin(true)
	stopDriver := c.startDriver()
	wantRefusal(api.ErrUnsupported, "stop one of them", "")
	usePlugin(false)
	if got, want := wantKind(dra.GPUClass), []Device{{Resource, "GPU-0"}, {"nvidia.com/mig-1g.10gb.me", "MIG-0"}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	stopDriver()
	wantRefusal(api.ErrUnavailable, "DRA driver is not running", dra.GPUClass)
	usePlugin(true)
	wantKind("")
}

func TestWhichClassASlavePodClaimsFrom(t *testing.T) {
	const mig = "nvidia.com/mig-1g.10gb"
	for _, tc := range []struct{ asked, setting, resource, want string }{
		{"", "", "", dra.GPUClass},
		{"", "", mig, dra.MIGClass},
		{"", "set", mig, "set"},
		{"asked", "set", "", "asked"},
		{AnyClass, "set", Resource, dra.GPUClass},
		{AnyClass, "set", mig, dra.MIGClass},
	} {
		pool := NewPool(nil, &Kubelet{}, func() Options { return Options{DeviceClass: tc.setting} })
		pool.usesDRA.Store(true)
		if got := pool.DeviceClass(Spec{DeviceClass: tc.asked, Resource: tc.resource}); got != tc.want {
			t.Errorf("%+v: got %q", tc, got)
		}
	}
}

func TestAnUnknownClaimFailsTheAllocationsOnlyWithDRA(t *testing.T) {
	c := newCluster(t)
	leftBehind := claimingPod(kube.SlaveNamespace, "old")
	leftBehind.Containers[0].DynamicResources[0].ClaimResources[0].DeviceName = "unpublished"
	c.otherPods = []*podresources.PodResources{leftBehind, podWith("ml", "job", gpus("GPU-1"))}
	pool, stopDriver := c.startWithDRA()
	stopDriver()
	_, err := pool.Allocations(t.Context())
	testenv.WantError(t, err, api.ErrUnavailable, "no ResourceSlice says which GPU")
	c.change(func() { c.noPlugin = false })
	if got, err := pool.Allocations(t.Context()); err != nil || len(got) != 1 || got[0].Pod != "job" {
		t.Errorf("with the device plugin: got %v, %v", got, err)
	}
}

func TestASlavePodLosesItsGPUToAPodOfTheOtherKind(t *testing.T) {
	pluginPod := func(namespace, name string) *podresources.PodResources {
		return podWith(namespace, name, gpus("GPU-0"))
	}
	for name, tc := range map[string]struct {
		first, second *podresources.PodResources
		want          string
	}{
		"to a claim":           {pluginPod(kube.SlaveNamespace, "slave"), claimingPod("ml", "job"), "job"},
		"to the device plugin": {claimingPod(kube.SlaveNamespace, "slave"), pluginPod("ml", "job"), "job"},
		"not for another GPU":  {claimingPod(kube.SlaveNamespace, "slave"), podWith("ml", "job", gpus("GPU-1")), "job slave"},
		"not to its own kind":  {pluginPod(kube.SlaveNamespace, "slave"), pluginPod("ml", "job"), "slave job"},
		"not to a slave pod":   {pluginPod(kube.SlaveNamespace, "old"), claimingPod(kube.SlaveNamespace, "new"), "old new"},
	} {
		c := newCluster(t)
		c.otherPods = []*podresources.PodResources{tc.first, tc.second}
		allocations, err := c.start().Allocations(t.Context())
		var pods []string
		for _, a := range allocations {
			pods = append(pods, a.Pod)
		}
		if strings.Join(pods, " ") != tc.want || err != nil {
			t.Errorf("%s: got %v, %v, want %s", name, allocations, err, tc.want)
		}
	}
}

func mustClaim(t *testing.T, pool *Pool) (slave string) {
	t.Helper()
	got, err := pool.CreateClaimingSlaves(t.Context(), spec, []Selection{{Count: 1, Among: []string{"GPU-0", "GPU-1"}}}, nil)
	if err != nil || !slices.Equal(got[0].DeviceIDs, []string{"GPU-0"}) {
		t.Fatalf("got %v, %v", got, err)
	}
	return got[0].Slave
}

// The cluster checks the grace period of every delete.
func TestAGPUIsClaimedAndReleased(t *testing.T) {
	c := newCluster(t)
	pool, _ := c.startWithDRA()
	name := mustClaim(t, pool)
	c.change(func() {
		pod := c.pods[name]
		claim := c.claims[*pod.Spec.ResourceClaims[0].ResourceClaimName]
		if _, limited := pod.Spec.Containers[0].Resources.Limits[Resource]; limited || len(pod.Spec.Containers[0].Resources.Claims) != 1 {
			t.Errorf("the container has %+v", pod.Spec.Containers[0].Resources)
		}
		if len(claim.OwnerReferences) != 1 || claim.OwnerReferences[0].UID != pod.UID {
			t.Fatalf("the garbage collector would not delete a claim that %+v own", claim.OwnerReferences)
		}
		request := claim.Spec.Devices.Requests[0].Exactly
		if request.DeviceClassName != dra.GPUClass || request.Count != 1 || !strings.HasSuffix(request.Selectors[1].CEL.Expression, `.uuid in ["GPU-0", "GPU-1"]`) {
			t.Errorf("the claim asks for %v", request)
		}
	})
	if slaves, err := pool.Slaves(t.Context()); err != nil || slaves[name].DeviceClass != dra.GPUClass || slaves[name].Resource != Resource || slaves[name].GPUs != 1 {
		t.Errorf("got %+v, %v", slaves, err)
	}
	mustRelease(t, pool, name)
	c.wantPods(0)
}

func TestARefusedClaimNamesThePodToRelease(t *testing.T) {
	c := newCluster(t)
	c.refuseClaims = true
	pool, _ := c.startWithDRA()
	got, err := pool.CreateClaimingSlaves(t.Context(), spec, []Selection{{Count: 1}}, nil)
	testenv.WantError(t, err, api.ErrDenied, "create a slave pod's ResourceClaim")
	c.wantPods(1)
	mustRelease(t, pool, got[0].Slave)
	c.wantPods(0)
}

func TestAnUnconfirmedRequestCreatesNoClaim(t *testing.T) {
	c := newCluster(t)
	pool, _ := c.startWithDRA()
	got, err := pool.CreateClaimingSlaves(t.Context(), spec, []Selection{{Count: 1}}, func() error { return api.Errorf(api.ErrDenied, "over quota") })
	testenv.WantError(t, err, api.ErrDenied, "over quota")
	c.change(func() {
		if len(c.claims) > 0 {
			t.Errorf("got the claims %v", c.claims)
		}
	})
	mustRelease(t, pool, got[0].Slave)
	c.wantPods(0)
}

func TestAClaimIsPreparedAgainUntilTheKubeletListsIt(t *testing.T) {
	c := newCluster(t)
	c.unprepared = true
	c.intercept = func(_ http.ResponseWriter, r *http.Request) bool {
		c.unprepared = c.unprepared && r.Method != http.MethodPatch
		return r.Method == http.MethodPatch
	}
	pool, _ := c.startWithDRA()
	mustClaim(t, pool)
}

func TestAReleaseWaitsUntilTheClaimIsDeallocated(t *testing.T) {
	c := newCluster(t)
	pool, _ := c.startWithDRA()
	name := mustClaim(t, pool)
	testenv.Eventually(t, "the watch reports the claim", func() bool { state, _ := pool.dra.CachedClaim(name); return state == dra.Allocated })
	c.change(func() { c.emit("DELETED", c.pods[name]); delete(c.pods, name) })
	testenv.Eventually(t, "the pod leaves the cache", func() bool { slaves, _ := pool.CachedSlaves(); return len(slaves) == 0 })
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	testenv.WantError(t, pool.awaitDeallocated(ended, name), api.ErrUnavailable, "kube-controller-manager")
	c.change(func() { c.deleteClaim(name) })
	must(t, pool.awaitDeallocated(t.Context(), name))
}

func wantEnded(t *testing.T, pool *Pool, slave, reason string) {
	t.Helper()
	testenv.Eventually(t, "the slave pod ends because "+reason, func() bool {
		slaves, _ := pool.CachedSlaves()
		return strings.Contains(slaves[slave].Ended, reason)
	})
}

func TestASlavePodEndsWithItsClaim(t *testing.T) {
	c := newCluster(t)
	pool, _ := c.startWithDRA()
	name := mustClaim(t, pool)
	c.change(func() { c.deleteClaim(name) })
	wantEnded(t, pool, name, "its ResourceClaim was deleted")
}

func TestASlavePodEndsOnlyOnceTheNodeHasChangedKind(t *testing.T) {
	c := newCluster(t)
	pool, stopDriver := c.startWithDRA()
	name := mustClaim(t, pool)
	slaves, _ := pool.CachedSlaves()
	pool = NewPool(pool.cluster, pool.kubelet, pool.options) // it does not run, so only the test verifies
	pool.cache.slaves = slaves
	endsWith := func(stillOffered time.Time) bool {
		pool.verifyKind(t.Context(), slaves, stillOffered)
		now, _, _ := pool.cache.read()
		return !now[name].IsLive()
	}
	stillOffered := pool.verifyKind(t.Context(), slaves, time.Time{})
	if stopDriver(); endsWith(time.Time{}) {
		t.Error("it has ended while the driver was only down")
	}
	if c.change(func() { c.noPlugin = false }); endsWith(stillOffered) {
		t.Error("it has ended while the driver may only be restarting")
	}
	if !endsWith(stillOffered.Add(-restartTime)) {
		t.Error("it has not ended")
	}
}

func TestOnlyAClassOfOnesOwnIsBlamedForAnUnallocatedClaim(t *testing.T) {
	for class, want := range map[string]bool{dra.GPUClass: false, dra.MIGClass: false, "large": true} {
		err := unschedulable("0/1 nodes are available: 1 cannot allocate all claims. preemption: no", class)
		if !errors.Is(err, api.ErrInsufficient) || errors.Is(err, ErrNotInClass) != want {
			t.Errorf("%s: got %v", class, err)
		}
	}
}
