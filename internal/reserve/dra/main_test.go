package dra

import (
	"net/http"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"
	resourcev1 "k8s.io/api/resource/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var must = testenv.Must

// apiServer serves objects by their path below the API group, and counts the requests for each.
type apiServer struct {
	t       *testing.T
	mu      sync.Mutex
	objects map[string]any
	reads   map[string]int
}

func newNode(t *testing.T) (*Node, *apiServer) {
	dir, server := testenv.SocketDir(t), &apiServer{t: t, objects: map[string]any{}, reads: map[string]int{}}
	testenv.WriteKubeconfig(t, dir+"/kubeconfig", testenv.APIServer(t, server), "gpu-7", testenv.Token("gpuhotplug-system:gpu-7"))
	return NewNode(kube.NewCluster(dir+"/kubeconfig", "boot"), dir), server
}

// put stores an object, or a handler that answers in its place.
func (s *apiServer) put(path string, object any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.objects[path] = object
}

func (s *apiServer) readsOf(path string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.reads[path]
}

func (s *apiServer) publish(slices ...resourcev1.ResourceSlice) {
	s.put("resourceslices", resourcev1.ResourceSliceList{Items: slices})
}

func (s *apiServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.URL.Path == "/readyz" { // the client trusts a 403 only from a server that is ready
		return
	}
	if pod := s.objects[r.URL.Path]; pod != nil {
		testenv.Reply(w, pod)
		return
	}
	if r.URL.Path == "/api/v1/nodes/gpu-7" {
		testenv.Reply(w, map[string]any{"metadata": map[string]any{"name": "gpu-7", "uid": "uid"}, "status": map[string]any{"nodeInfo": map[string]any{"bootID": "boot"}}})
		return
	}
	name := strings.TrimPrefix(r.URL.Path, "/apis/resource.k8s.io/v1/")
	if name == "resourceslices" && r.FormValue("fieldSelector") != "spec.nodeName=gpu-7,spec.driver=gpu.nvidia.com" {
		s.t.Errorf("%v asks for the slices of other nodes or drivers", r.URL)
	}
	s.reads[name]++
	switch object := s.objects[name].(type) {
	case nil:
		segments := strings.Split("/"+name, "/")
		details := map[string]string{"kind": segments[len(segments)-2], "name": segments[len(segments)-1]}
		w.WriteHeader(http.StatusNotFound)
		testenv.Reply(w, map[string]any{"kind": "Status", "code": http.StatusNotFound, "details": details})
	case http.HandlerFunc:
		object(w, r)
	default:
		testenv.Reply(w, object)
	}
}

var forbidden http.HandlerFunc = func(w http.ResponseWriter, _ *http.Request) {
	testenv.Refuse(w, http.StatusForbidden, "not for you", "")
}

// published returns a device with attributes, which are pairs of a name and a value.
func published(name string, attributes ...string) resourcev1.Device {
	d := resourcev1.Device{Name: name, Attributes: map[resourcev1.QualifiedName]resourcev1.DeviceAttribute{}}
	for i := 0; i < len(attributes); i += 2 {
		d.Attributes[resourcev1.QualifiedName(attributes[i])] = resourcev1.DeviceAttribute{StringValue: &attributes[i+1]}
	}
	return d
}

func gpu(index string) resourcev1.Device {
	return published("gpu-"+index, "type", "gpu", "uuid", "GPU-"+index)
}

func slice(pool string, generation int64, devices ...resourcev1.Device) resourcev1.ResourceSlice {
	return resourcev1.ResourceSlice{Spec: resourcev1.ResourceSliceSpec{Pool: resourcev1.ResourcePool{Name: pool, Generation: generation}, Devices: devices}}
}
