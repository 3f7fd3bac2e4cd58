package reserve

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	must = testenv.Must
	spec = Spec{Target: target.Target{Namespace: "default", Pod: "notebook", PodUID: "pod-uid", Container: "main"}, Grace: time.Minute}

	defaultOptions = Options{
		Image: func(context.Context) (string, error) { return "pause", nil },
		CPU:   resource.MustParse("50m"), Memory: resource.MustParse("32Mi"), SchedulerName: "default-scheduler",
	}
)

// gpusOfNode is how many GPUs the kubelet of a cluster has.
const gpusOfNode = 8

// cluster is an API server, a scheduler and a kubelet. Each slave pod is admitted as soon as it is created.
type cluster struct {
	podresources.UnimplementedPodResourcesListerServer
	t *testing.T
	// dir is the kubelet's root directory.
	dir string

	mu     sync.Mutex
	node   corev1.Node
	pods   map[string]corev1.Pod
	events []any
	// otherPods are listed by the kubelet besides the slave pods.
	otherPods   []*podresources.PodResources
	claims      map[string]resourcev1.ResourceClaim
	claimEvents []any
	// noPlugin says that the device plugin offers nothing, and unprepared that the DRA driver prepares nothing.
	noPlugin, unprepared, refuseClaims bool
	// notify is closed and replaced on every event. Closing endWatches ends every watch.
	notify, endWatches chan struct{}
	// intercept may answer a request about pods in the server's place.
	intercept func(http.ResponseWriter, *http.Request) bool
	// serveNode answers a request for the Node object.
	serveNode func(http.ResponseWriter)
	// admit decides a new pod's status, or why it is invalid.
	admit func(*corev1.Pod) error
}

func newCluster(t *testing.T) *cluster {
	c := &cluster{t: t, pods: map[string]corev1.Pod{}, notify: make(chan struct{}), endWatches: make(chan struct{}), admit: admitted}
	c.dir, c.claims = testenv.SocketDir(t), map[string]resourcev1.ResourceClaim{}
	c.node.Name, c.node.UID, c.node.Status.NodeInfo.BootID = "gpu-7", "node-uid", "boot"
	c.serveNode = func(w http.ResponseWriter) { testenv.Reply(w, c.node) }
	c.advertise(gpusOfNode)
	return c
}

// advertise sets what the Node object shows.
func (c *cluster) advertise(gpus int64) {
	c.node.Status.Allocatable = corev1.ResourceList{Resource: *resource.NewQuantity(gpus, resource.DecimalSI)}
}

func admitted(pod *corev1.Pod) error {
	pod.Status.StartTime = new(metav1.Now())
	return nil
}

func (c *cluster) change(edit func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	edit()
}

// start returns a pool that runs until the test ends.
func (c *cluster) start() *Pool {
	t, dir := c.t, c.dir
	server := grpc.NewServer()
	podresources.RegisterPodResourcesListerServer(server, c)
	testenv.Serve(t, server, filepath.Join(dir, "pod-resources", "kubelet.sock"))
	kubelet, err := DialKubelet(dir)
	must(t, err)
	t.Cleanup(func() { must(t, kubelet.Close()) })

	testenv.WriteKubeconfig(t, dir+"/kubeconfig", testenv.APIServer(t, c), "gpu-7", testenv.Token("gpuhotplug-system:gpu-7"))
	pool := NewPool(kube.NewCluster(dir+"/kubeconfig", "boot"), kubelet, func() Options { return defaultOptions })
	var running sync.WaitGroup
	running.Go(func() { pool.Run(t.Context()) })
	t.Cleanup(running.Wait)
	return pool
}

func (c *cluster) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method == http.MethodGet && r.URL.Path == slavesPath && r.FormValue("labelSelector") != "gpuhotplug.io/node=gpu-7" {
		c.t.Errorf("%v asks for other nodes' pods", r.URL)
	}
	if strings.HasPrefix(r.URL.Path, "/apis/"+kube.DRAGroup) {
		c.serveDRA(w, r)
		return
	}
	if r.FormValue("watch") == "true" {
		c.watch(w, r, &c.events)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case r.URL.Path == "/api/v1/nodes/gpu-7":
		c.serveNode(w)
	case c.intercept != nil && c.intercept(w, r):
	case r.Method == http.MethodGet && path.Dir(r.URL.Path) == slavesPath:
		if pod, ok := c.pods[path.Base(r.URL.Path)]; ok {
			testenv.Reply(w, pod)
		} else {
			testenv.Refuse(w, http.StatusNotFound, "no such pod", path.Base(r.URL.Path))
		}
	case r.Method == http.MethodGet:
		list := corev1.PodList{Items: slices.Collect(maps.Values(c.pods))}
		list.Kind, list.ResourceVersion = "PodList", fmt.Sprint(len(c.events))
		testenv.Reply(w, list)
	case r.Method == http.MethodPost:
		c.create(w, r)
	case r.Method == http.MethodDelete:
		c.delete(w, r)
	}
}

func (c *cluster) create(w http.ResponseWriter, r *http.Request) {
	var pod corev1.Pod
	if err := json.NewDecoder(r.Body).Decode(&pod); err != nil {
		c.t.Error(err)
	}
	if err := c.admit(&pod); err != nil {
		testenv.Refuse(w, http.StatusUnprocessableEntity, err.Error(), "")
		return
	}
	pod.UID = types.UID("uid of " + pod.Name)
	pod.Spec.Containers[0].Resources.Requests = pod.Spec.Containers[0].Resources.Limits
	c.pods[pod.Name] = pod
	c.emit("ADDED", pod)
	testenv.Reply(w, pod)
}

func (c *cluster) delete(w http.ResponseWriter, r *http.Request) {
	name := r.URL.Path[len(slavesPath)+1:]
	pod, ok := c.pods[name]
	// A longer grace period would keep the GPU, and with none a claim would be free before it is unprepared.
	var grace int64
	if len(pod.Spec.ResourceClaims) > 0 {
		grace = 1
	}
	var options metav1.DeleteOptions
	if err := json.NewDecoder(r.Body).Decode(&options); err != nil || options.GracePeriodSeconds == nil || *options.GracePeriodSeconds != grace {
		c.t.Errorf("a delete with %v, %v, want a grace period of %d s", &options, err, grace)
	}
	if !ok {
		testenv.Refuse(w, http.StatusNotFound, "no such pod", name)
		return
	}
	delete(c.pods, name)
	c.emit("DELETED", pod)
	c.deleteClaim(name)
}

// update edits a pod and tells the watches. The caller holds the lock.
func (c *cluster) update(name string, edit func(*corev1.Pod)) {
	pod := c.pods[name]
	edit(&pod)
	c.pods[name] = pod
	c.emit("MODIFIED", pod)
}

func (c *cluster) emit(kind string, pod corev1.Pod) {
	pod.ResourceVersion = fmt.Sprint(len(c.events) + 1)
	c.events = append(c.events, map[string]any{"type": kind, "object": pod})
	c.wakeWatches()
}

func (c *cluster) wakeWatches() {
	close(c.notify)
	c.notify = make(chan struct{})
}

func (c *cluster) watch(w http.ResponseWriter, r *http.Request, all *[]any) {
	var sent int
	if _, err := fmt.Sscan(r.FormValue("resourceVersion"), &sent); err != nil {
		c.t.Errorf("%v does not continue from the list", r.URL)
	}
	for {
		c.mu.Lock()
		events, notify, endWatches := (*all)[sent:], c.notify, c.endWatches
		c.mu.Unlock()
		for _, event := range events {
			testenv.Reply(w, event)
		}
		sent += len(events)
		select {
		case <-notify:
		case <-endWatches:
			return
		case <-r.Context().Done():
			return
		}
	}
}

// List names each device after its pod, and lists it twice, as the kubelet does for a device on two NUMA nodes.
func (c *cluster) List(context.Context, *podresources.ListPodResourcesRequest) (*podresources.ListPodResourcesResponse, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	reply := podresources.ListPodResourcesResponse{PodResources: slices.Clone(c.otherPods)}
	for name, pod := range c.pods {
		if len(pod.Spec.ResourceClaims) > 0 && !c.unprepared {
			reply.PodResources = append(reply.PodResources, claimingPod(kube.SlaveNamespace, name))
			continue
		}
		var ids []string
		for i := range pod.Spec.Containers[0].Resources.Limits.Name(Resource, "").Value() {
			if !finished(&pod) {
				ids = append(ids, fmt.Sprint(name, "/", i))
			}
		}
		reply.PodResources = append(reply.PodResources, podWith(kube.SlaveNamespace, name, gpus(ids...), gpus(ids...)))
	}
	return &reply, nil
}

func (c *cluster) GetAllocatableResources(context.Context, *podresources.AllocatableResourcesRequest) (*podresources.AllocatableResourcesResponse, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var reply podresources.AllocatableResourcesResponse
	if c.noPlugin {
		return &reply, nil
	}
	for index := range gpusOfNode {
		reply.Devices = append(reply.Devices, gpus(fmt.Sprint(index)))
	}
	return &reply, nil
}

func gpus(ids ...string) *podresources.ContainerDevices {
	return &podresources.ContainerDevices{ResourceName: Resource, DeviceIds: ids}
}

func podWith(namespace, name string, devices ...*podresources.ContainerDevices) *podresources.PodResources {
	return &podresources.PodResources{Namespace: namespace, Name: name, Containers: []*podresources.ContainerResources{{Name: "c", Devices: devices}}}
}
