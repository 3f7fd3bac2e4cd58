package testnode

import (
	"cmp"
	"errors"
	"maps"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The images of test/images.
const (
	BareImage  = "localhost/bare:1"
	ShellImage = "localhost/shell:1"
)

// GPUResource is the resource that the device plugin advertises.
const GPUResource corev1.ResourceName = "nvidia.com/gpu"

// NewPod describes a pod in the default namespace with one container, "main", which runs as root and has no shell.
func NewPod(name string, edits ...func(*corev1.Pod)) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: name},
		Spec:       corev1.PodSpec{AutomountServiceAccountToken: new(false)},
	}
	WithContainer("main")(pod)
	for _, edit := range edits {
		edit(pod)
	}
	return pod
}

// WithContainer adds a container.
func WithContainer(name string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: name, Image: BareImage, ImagePullPolicy: corev1.PullNever})
	}
}

// WithGPUs makes the first container ask the scheduler for GPUs. On a node with DRA, [Node.CreatePod] turns the limit into a claim.
func WithGPUs(count int) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{GPUResource: *resource.NewQuantity(int64(count), resource.DecimalSI)}
	}
}

// WithShell gives the first container busybox.
func WithShell(pod *corev1.Pod) { pod.Spec.Containers[0].Image = ShellImage }

// NonRoot runs every container as an ordinary user.
func NonRoot(pod *corev1.Pod) {
	pod.Spec.SecurityContext = &corev1.PodSecurityContext{RunAsUser: new(int64(1000)), RunAsGroup: new(int64(1000))}
}

// PodPath returns a pod's path on the API server.
func PodPath(namespace, name string) string { return podsPath(namespace) + "/" + name }

func podsPath(namespace string) string { return "/api/v1/namespaces/" + namespace + "/pods" }

// CreatePod creates a pod and returns it as it was stored. In a cluster of several nodes, the scheduler is told to use
// this node, unless the pod names a node itself. On a node with DRA, limits of NVIDIA's resources become claims.
func (n *Node) CreatePod(pod *corev1.Pod) *corev1.Pod {
	n.t.Helper()
	if n.hasPeers.Load() && pod.Spec.NodeName == "" {
		pod = pod.DeepCopy()
		selector := map[string]string{corev1.LabelHostname: n.Name}
		maps.Copy(selector, pod.Spec.NodeSelector)
		pod.Spec.NodeSelector = selector
	}
	if n.UsesDRA() {
		pod = n.withClaimsForLimits(pod)
	}
	var created corev1.Pod
	n.must(n.API(http.MethodPost, podsPath(pod.Namespace), pod, &created))
	return &created
}

// RunPod creates a pod, waits until its containers run, and returns the first.
func (n *Node) RunPod(pod *corev1.Pod) Container {
	n.t.Helper()
	return n.AwaitPod(n.CreatePod(pod))
}

// AwaitPod waits until the containers of a created pod run, and returns the first.
func (n *Node) AwaitPod(pod *corev1.Pod) Container {
	n.t.Helper()
	for _, c := range pod.Spec.Containers[1:] {
		n.AwaitContainer(pod, c.Name)
	}
	return n.AwaitContainer(pod, pod.Spec.Containers[0].Name)
}

// Pod returns a pod as the API server has it now.
func (n *Node) Pod(namespace, name string) (*corev1.Pod, error) {
	var pod corev1.Pod
	return &pod, n.API(http.MethodGet, PodPath(namespace, name), nil, &pod)
}

// Pods returns the pods of a namespace.
func (n *Node) Pods(namespace string) ([]corev1.Pod, error) {
	var list corev1.PodList
	err := n.API(http.MethodGet, podsPath(namespace), nil, &list)
	return list.Items, err
}

// SlavePods returns the slave pods of the whole cluster.
func (n *Node) SlavePods() []corev1.Pod {
	n.t.Helper()
	pods, err := n.Pods(SlaveNamespace)
	n.must(err)
	return pods
}

// DeletePod starts the graceful deletion of a pod, if it exists.
func (n *Node) DeletePod(namespace, name string) {
	n.t.Helper()
	n.deletePod(PodPath(namespace, name))
}

// ForceDeletePod removes a pod from the API server at once, if it exists.
func (n *Node) ForceDeletePod(namespace, name string) {
	n.t.Helper()
	n.deletePod(PodPath(namespace, name) + "?gracePeriodSeconds=0")
}

// DiscardPod removes a pod as fast as is safe for the next pod, if it exists. A pod with a claim gets a grace period of 1 s, and
// DiscardPod waits until it is gone. A forced deletion would free the claim before the DRA driver has unprepared its devices,
// which stalls the next pod that gets them for over a minute.
func (n *Node) DiscardPod(namespace, name string) {
	n.t.Helper()
	pod, err := n.Pod(namespace, name)
	if errors.Is(err, ErrNotFound) {
		return
	}
	if n.must(err); len(pod.Spec.ResourceClaims) == 0 {
		n.ForceDeletePod(namespace, name)
		return
	}
	n.deletePod(PodPath(namespace, name) + "?gracePeriodSeconds=1")
	n.Await("pod "+name+" is gone", func() error {
		now, err := n.Pod(namespace, name)
		if errors.Is(err, ErrNotFound) || err == nil && now.UID != pod.UID {
			return nil
		}
		return cmp.Or(err, errors.New("it is still terminating"))
	})
}

// EvictPod evicts a pod, as a drain does.
func (n *Node) EvictPod(namespace, name string) {
	n.t.Helper()
	eviction := map[string]any{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": map[string]string{"name": name}}
	n.must(n.API(http.MethodPost, PodPath(namespace, name)+"/eviction", eviction, nil))
}

func (n *Node) deletePod(path string) {
	n.t.Helper()
	if err := n.API(http.MethodDelete, path, nil, nil); !errors.Is(err, ErrNotFound) {
		n.must(err)
	}
}
