package kube

import (
	"crypto/sha256"
	"fmt"

	"k8s.io/apimachinery/pkg/util/validation"
)

// These name the objects that setup creates and that the daemon relies on.
const (
	// SlaveNamespace holds the slave pods, out of reach of tenants and their quotas.
	SlaveNamespace = "gpuhotplug"
	// SystemNamespace holds the nodes' identities. It is separate from the slave pods' namespace,
	// because anyone who can create a pod can mount the Secrets in that pod's namespace.
	SystemNamespace = "gpuhotplug-system"
	// AccountPrefix is the prefix of the user name of every node's identity.
	AccountPrefix = "system:serviceaccount:" + SystemNamespace + ":"
	// ChartAccount is the ServiceAccount in [SystemNamespace] that all pods of the Helm chart share.
	ChartAccount = "gpuhotplugd"
	// PriorityClass keeps slave pods from being preempted, and from preempting.
	PriorityClass = "gpuhotplug"
	// SystemClassPrefix starts the names of the PriorityClasses that Kubernetes keeps for itself.
	SystemClassPrefix = "system-"
	// SlavePolicy restricts the spec of slave pods, and lets each node touch only its own slave pods.
	SlavePolicy = "gpuhotplug-slave-pods"
	// PriorityPolicy keeps all other pods from using [PriorityClass].
	PriorityPolicy = "gpuhotplug-priority"
	// AttachmentPolicy lets each node write only its own GPUAttachments.
	AttachmentPolicy = "gpuhotplug-attachments"
	// ClaimPolicy lets each node create ResourceClaims only for its own slave pods.
	ClaimPolicy = "gpuhotplug-claims"
	// DeschedulerPolicy keeps the descheduler from evicting slave pods.
	DeschedulerPolicy = "gpuhotplug-descheduler"

	// NodeKey is the annotation of a slave pod that names its node, and the label that selects a node's slave pods.
	NodeKey = "gpuhotplug.io/node"
	// PlaceholderKey is the annotation of a slave pod that holds or awaits a GPU for a waiting request.
	PlaceholderKey = "gpuhotplug.io/placeholder"
	// SlaveContainer is the name of a slave pod's container.
	SlaveContainer = "reservation"
)

// Policies returns the names of the ValidatingAdmissionPolicies. Each has a binding of the same name.
func Policies() []string {
	return []string{AttachmentPolicy, ClaimPolicy, DeschedulerPolicy, PriorityPolicy, SlavePolicy}
}

// LabelValue shortens a name that is too long for a label, and keeps it unique.
func LabelValue(name string) string {
	if len(name) <= validation.LabelValueMaxLength {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%.46s-%x", name, sum[:8])
}
