package reserve

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// Slave pods outlive the daemon that created them, so every later release must read these keys.
// Each is an annotation with the exact value. nodeKey is a label too, which the watch and the admission policy rely on.
const (
	nodeKey      = kube.NodeKey
	namespaceKey = "gpuhotplug.io/target-namespace"
	podKey       = "gpuhotplug.io/target-pod"
	podUIDKey    = "gpuhotplug.io/target-uid"
	containerKey = "gpuhotplug.io/target-container"
	gangKey      = "gpuhotplug.io/gang"
	termsKey     = "gpuhotplug.io/terms"
	// placeholderKey marks a slave pod that has no target yet, and reservedKey says when such a pod last got one.
	placeholderKey = kube.PlaceholderKey
	reservedKey    = "gpuhotplug.io/reserved-at"
	// settingsKey has the [Options.Settings] that the pod was created with. Webhooks can change the spec itself.
	settingsKey = "gpuhotplug.io/settings"
	// classKey is the target's PriorityClass, if the pod was given that. The API server replaces an empty one in the spec with its default.
	classKey = "gpuhotplug.io/target-priority-class"
	// Only a slave pod with a claim has the next three. They say what the claim asks for.
	deviceClassKey = "gpuhotplug.io/device-class"
	resourceKey    = "gpuhotplug.io/resource"
	countKey       = "gpuhotplug.io/count"
	// retriedKey changes to make the kubelet try again to prepare or unprepare a claim. Nothing reads it.
	retriedKey = "gpuhotplug.io/retried-at"
)

// These labels copy the annotations that name the target, for users' selectors. Cilium allocates a cluster-wide
// identity for each distinct set of labels, but ignores keys that start with "annotation".
// Earlier releases used namespaceKey and podKey themselves as labels.
const (
	namespaceLabel = "annotation." + namespaceKey
	podLabel       = "annotation." + podKey
)

// extraGrace is how much longer than its target's grace period an evicted slave pod keeps its GPU.
const extraGrace = 30 * time.Second

func manifest(spec Spec, gpus int, node *corev1.Node, image string, options Options) *corev1.Pod {
	grace := int64((spec.Grace + extraGrace) / time.Second)
	// Limits alone make the pod Guaranteed, and a fractional CPU keeps the CPU manager from pinning a core to it.
	limits := corev1.ResourceList{
		corev1.ResourceCPU:    options.CPU,
		corev1.ResourceMemory: options.Memory,
		spec.resource():       *resource.NewQuantity(int64(gpus), resource.DecimalSI),
	}
	return &corev1.Pod{
		ObjectMeta: metadata(spec, node, options),
		Spec: corev1.PodSpec{
			// The pod goes through the scheduler. Setting nodeName would race with the scheduler,
			// and the kubelet could then reject a tenant's pod.
			Affinity: &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
				RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
					MatchFields: []corev1.NodeSelectorRequirement{{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{node.Name}}},
				}}},
			}},
			SchedulerName:                 options.SchedulerName,
			Tolerations:                   []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
			PriorityClassName:             spec.priorityClass(),
			AutomountServiceAccountToken:  new(false),
			EnableServiceLinks:            new(false),
			TerminationGracePeriodSeconds: &grace,
			SecurityContext: &corev1.PodSecurityContext{
				RunAsNonRoot: new(true), RunAsUser: new(int64(65535)), RunAsGroup: new(int64(65535)),
				SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
			},
			Containers: []corev1.Container{{
				Name: kube.SlaveContainer, Image: image, ImagePullPolicy: corev1.PullIfNotPresent,
				Resources: corev1.ResourceRequirements{Limits: limits},
				// The sleep keeps the GPU reserved after an eviction, until the daemon has taken it from the container.
				Lifecycle: &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: grace}}},
				// The root filesystem stays writable. NVIDIA's CDI hooks write to it, and crun before 1.26
				// would have made it read-only by then.
				SecurityContext: &corev1.SecurityContext{
					AllowPrivilegeEscalation: new(false),
					Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
				},
			}},
		},
	}
}

// useClaim makes a slave pod get its GPUs from a claim instead of from the device plugin.
func useClaim(pod *corev1.Pod, spec Spec, gpus int, node, class string) {
	pod.Annotations[deviceClassKey], pod.Annotations[resourceKey], pod.Annotations[countKey] = class, string(spec.resource()), strconv.Itoa(gpus)
	pod.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: kube.SlaveClaim, ResourceClaimName: new(kube.ClaimName(pod.Name, node))}}
	// PodResources lists only the claims that a container names.
	resources := &pod.Spec.Containers[0].Resources
	resources.Claims = []corev1.ResourceClaim{{Name: kube.SlaveClaim}}
	delete(resources.Limits, spec.resource())
	// The kubelet keeps a claim prepared until the preStop hook has ended, and never cuts a sleep short.
	// A command ends with its container, so the daemon can free the GPUs of an evicted pod early.
	pod.Spec.Containers[0].Lifecycle.PreStop = &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: []string{kube.PreStopCommand}}}
}

func metadata(spec Spec, node *corev1.Node, options Options) metav1.ObjectMeta {
	labels, annotations := targetMetadata(spec)
	labels[nodeKey], annotations[nodeKey] = kube.LabelValue(node.Name), node.Name
	// Karpenter would consolidate the node, and so end the work that the GPU was attached for.
	annotations["karpenter.sh/do-not-disrupt"] = "true"
	// The descheduler obeys this only if it is configured to. See also [kube.DeschedulerPolicy].
	annotations["descheduler.alpha.kubernetes.io/prefer-no-eviction"] = "true"
	meta := metav1.ObjectMeta{
		Name: slaveName(cmp.Or(spec.Target.Pod, "placeholder")), Labels: labels, Annotations: annotations,
		// With a controller, `kubectl drain` needs no --force. An owner in another namespace would get the pod garbage-collected.
		OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID, Controller: new(true)}},
	}
	if spec.Gang != "" {
		meta.Annotations[gangKey] = spec.Gang
	}
	if options.Settings != "" {
		meta.Annotations[settingsKey] = options.Settings
	}
	if spec.isPlaceholder() {
		meta.Annotations[placeholderKey] = "true"
	}
	if spec.Priority.FromTarget {
		meta.Annotations[classKey] = spec.Priority.Class
	}
	return meta
}

// targetMetadata returns the labels and annotations that a move or a renewal changes.
func targetMetadata(spec Spec) (labels, annotations map[string]string) {
	t := spec.Target
	terms, _ := json.Marshal(spec.Terms) // Terms has no field that can fail to encode
	return map[string]string{namespaceLabel: t.Namespace, podLabel: kube.LabelValue(t.Pod)},
		map[string]string{namespaceKey: t.Namespace, podKey: t.Pod, podUIDKey: t.PodUID, containerKey: t.Container, termsKey: string(terms)}
}

// slaveName never returns the same name twice, because PodResources identifies pods by name only.
func slaveName(pod string) string {
	return strings.TrimRight(fmt.Sprintf("%.40s", strings.ReplaceAll(pod, ".", "-")), "-") + "-gpu-" + strings.ToLower(rand.Text()[:10])
}
