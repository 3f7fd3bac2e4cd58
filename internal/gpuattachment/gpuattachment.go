// Package gpuattachment has the types of the custom resource GPUAttachment, which stands for one GPU that a pod has or waits for.
// The daemon writes these objects, and `kubectl gpu` reads them. The names in JSON are released.
package gpuattachment

import (
	"net/url"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// The names of the resource.
const (
	Group      = "gpuhotplug.io"
	Version    = "v1alpha1"
	APIVersion = Group + "/" + Version
	Kind       = "GPUAttachment"
	Resource   = "gpuattachments"
	// CRD is the name of the CustomResourceDefinition.
	CRD = Resource + "." + Group
	// QuotaKey is the entry of a ResourceQuota that caps a namespace.
	QuotaKey = "count/" + CRD
)

// StateWaiting is the state of a GPU that a request in the node's queue waits for. The other states are those of an [api.Attachment].
const StateWaiting api.AttachmentState = "waiting"

// GPUAttachment is one GPU that a pod has or waits for. Its name means nothing.
// It has the pod's labels that are chosen under [chargeback], and the label gpuhotplug.io/node.
type GPUAttachment struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`

	Spec   Spec   `json:"spec"`
	Status Status `json:"status"`
}

// Spec says who asked for the GPU.
type Spec struct {
	NodeName string `json:"nodeName"`
	PodName  string `json:"podName"`
	// PodUID is the UID by which the kubelet knows the pod: for a static pod, not that of its mirror.
	PodUID    string `json:"podUID"`
	Container string `json:"container"`
	// Resource is the extended resource, such as nvidia.com/gpu.
	Resource string `json:"resource,omitempty"`
	// Source is [api.SourceSocket], [api.SourceAnnotation] or [api.SourcePod].
	Source string `json:"source"`
}

// Status says what has become of the request.
type Status struct {
	State api.AttachmentState `json:"state"`
	// ID is the ID of the attachment on its node. It is empty in the state waiting.
	ID string `json:"id,omitempty"`
	// GPU is zero until one is reserved.
	GPU api.GPU `json:"gpu,omitzero"`
	// Message says what the pod waits for, or why it is losing the GPU.
	Message    string      `json:"message,omitempty"`
	AttachedAt metav1.Time `json:"attachedAt,omitzero"`
	ExpiresAt  metav1.Time `json:"expiresAt,omitzero"`
}

// List is what the API server returns for a collection.
type List struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`

	Items []GPUAttachment `json:"items"`
}

// DeepCopyObject implements [runtime.Object].
func (a *GPUAttachment) DeepCopyObject() runtime.Object {
	clone := *a
	a.DeepCopyInto(&clone.ObjectMeta)
	return &clone
}

// Path returns the API path of a namespace's objects, or of all objects for "".
func Path(namespace string) string {
	if namespace == "" {
		return "/apis/" + APIVersion + "/" + Resource
	}
	return "/apis/" + APIVersion + "/namespaces/" + url.PathEscape(namespace) + "/" + Resource
}
