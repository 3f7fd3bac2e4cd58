package dra

import (
	"errors"
	"net/http"
	"strings"
	"testing"

	resourcev1 "k8s.io/api/resource/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func tainted(d resourcev1.Device, effect resourcev1.DeviceTaintEffect) resourcev1.Device {
	d.Taints = []resourcev1.DeviceTaint{{Key: "gpu.nvidia.com/xid", Effect: effect}}
	return d
}

func TestWhichDevicesAreOffered(t *testing.T) {
	exclusive := gpu("0")
	exclusive.AllowMultipleAllocations = new(false)
	for name, tc := range map[string]struct {
		slices []resourcev1.ResourceSlice
		want   string
	}{
		"several slices":    {[]resourcev1.ResourceSlice{slice("p", 1, gpu("1")), slice("p", 1, exclusive)}, "GPU-0 GPU-1"},
		"a MIG device":      {[]resourcev1.ResourceSlice{slice("p", 1, published("m", "type", "mig", "uuid", "MIG-0", "profile", "1g.10gb"))}, "MIG-0 nvidia.com/mig-1g.10gb"},
		"an old generation": {[]resourcev1.ResourceSlice{slice("p", 1, gpu("0"), gpu("1")), slice("p", 2, gpu("1")), slice("p", 1, published("v", "type", "vfio"))}, "GPU-1"},
		"two pools":         {[]resourcev1.ResourceSlice{slice("p", 1, gpu("0")), slice("q", 5, gpu("1"))}, "GPU-0 GPU-1"},
		"taints": {[]resourcev1.ResourceSlice{slice("p", 1,
			tainted(gpu("0"), "NoSchedule"), tainted(gpu("1"), "NoExecute"), tainted(gpu("2"), "None"), tainted(gpu("3"), "FromALaterRelease"),
		)}, "GPU-2 GPU-3"},
		"only tainted devices": {[]resourcev1.ResourceSlice{slice("p", 1, tainted(gpu("0"), "NoSchedule"))}, ""},
		"no slice":             {},
	} {
		node, server := newNode(t)
		server.publish(tc.slices...)
		devices, err := node.Devices(t.Context())
		var got []string
		for _, d := range devices {
			got = append(got, strings.TrimSuffix(d.UUID+" "+d.Resource, " nvidia.com/gpu"))
		}
		if strings.Join(got, " ") != tc.want || errors.Is(err, api.ErrUnavailable) != (tc.want == "") {
			t.Errorf("%s: got %q, %v, want %q", name, got, err, tc.want)
		}
	}
}

func TestOneSharedDeviceRefusesTheNode(t *testing.T) {
	multiple, counted := gpu("1"), gpu("1")
	multiple.AllowMultipleAllocations = new(true)
	counted.ConsumesCounters = []resourcev1.DeviceCounterConsumption{{CounterSet: "gpu-1"}}
	for name, tc := range map[string]struct {
		device resourcev1.Device
		text   string
	}{
		"passthrough":                 {published("v", "type", "vfio", "uuid", "GPU-1"), "PassthroughSupport"},
		"multiple allocations":        {multiple, "several claims at once"},
		"even with a taint":           {tainted(multiple, "NoSchedule"), "several claims at once"},
		"a GPU that can be split":     {counted, "DynamicMIG"},
		"a MIG device yet to be made": {published("m", "type", "mig", "profile", "1g.10gb"), "DynamicMIG"},
		"a type from a later release": {published("x", "type", "vgpu", "uuid", "GPU-1"), "unknown kind"},
		"a GPU without a UUID":        {published("x", "type", "gpu"), "unknown kind"},
	} {
		t.Run(name, func(t *testing.T) {
			node, server := newNode(t)
			server.publish(slice("p", 1, gpu("0"), tc.device))
			_, err := node.Devices(t.Context())
			testenv.WantError(t, err, api.ErrUnsupported, tc.text)
		})
	}
}

func TestAFailedListOfSlicesSaysWhatToDo(t *testing.T) {
	node, server := newNode(t)
	server.put("resourceslices", http.HandlerFunc(http.NotFound))
	_, err := node.Devices(t.Context())
	testenv.WantError(t, err, api.ErrUnsupported, "Kubernetes 1.34")
	server.put("resourceslices", forbidden)
	_, err = node.Devices(t.Context())
	testenv.WantError(t, err, api.ErrDenied, "list the node's ResourceSlices")
}

func TestAUUIDOutlivesItsSlice(t *testing.T) {
	node, server := newNode(t)
	server.publish(slice("p", 1, gpu("0")))
	for range 2 {
		if uuid, err := node.UUID(t.Context(), "gpu-0"); uuid != "GPU-0" || err != nil {
			t.Errorf("got %q, %v", uuid, err)
		}
		server.publish()
		_, err := node.UUID(t.Context(), "gpu-1")
		testenv.WantError(t, err, api.ErrUnavailable, "no ResourceSlice says which GPU")
	}
}

func TestTheWatchAnswersForTheAPIServerUnlessItIsBroken(t *testing.T) {
	node, server := newNode(t)
	server.publish(slice("p", 3, gpu("7")))
	want := func(uuid string) {
		t.Helper()
		if got, err := node.Devices(t.Context()); err != nil || len(got) != 1 || got[0].UUID != uuid {
			t.Errorf("got %v, %v, want %s", got, err, uuid)
		}
	}
	first, replaced := slice("p", 1, gpu("0")), slice("p", 2, published("gpu-0", "type", "gpu", "uuid", "GPU-new"))
	first.Name, replaced.Name = "first", "replaced"
	watch := node.slices.collection()
	watch.Listed([]resourcev1.ResourceSlice{first})
	want("GPU-0")
	watch.Changed(&replaced, false)
	watch.Changed(&first, true)
	want("GPU-new")
	watch.Changed(&replaced, true)
	if uuid, err := node.UUID(t.Context(), "gpu-0"); uuid != "GPU-new" || err != nil || server.readsOf("resourceslices") != 0 {
		t.Errorf("got %q, %v after %d lists", uuid, err, server.readsOf("resourceslices"))
	}
	watch.Broken(errors.New("broken"))
	want("GPU-7")
}
