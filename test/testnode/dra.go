package testnode

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The DeviceClasses of a cluster in which the DRA driver has run.
const (
	GPUClass = "gpu.nvidia.com"
	MIGClass = "mig.nvidia.com"
)

// DRAPath is the root of the DRA objects on the API server.
const DRAPath = "/apis/resource.k8s.io/v1"

// DRADevice is a device in one of the node's ResourceSlices.
type DRADevice struct {
	Name, UUID string
	// Resource is the name under which the device plugin would advertise the device, with the MIG strategy "mixed".
	Resource string
}

// DRADevices returns the devices that the DRA driver now publishes for the node, and remembers their UUIDs for [Node.Allocations].
func (n *Node) DRADevices() ([]DRADevice, error) {
	var list resourcev1.ResourceSliceList
	if err := n.API(http.MethodGet, n.slicesPath(), nil, &list); err != nil {
		return nil, err
	}
	var devices []DRADevice
	for _, slice := range list.Items {
		for _, published := range slice.Spec.Devices {
			device := DRADevice{Name: published.Name, UUID: attribute(published, "uuid"), Resource: string(GPUResource)}
			if attribute(published, "type") == "mig" {
				device.Resource = resourcePrefix + "mig-" + attribute(published, "profile")
			}
			n.deviceUUIDs.Store(device.Name, device.UUID)
			devices = append(devices, device)
		}
	}
	return devices, nil
}

func attribute(device resourcev1.Device, name resourcev1.QualifiedName) string {
	if value := device.Attributes[name].StringValue; value != nil {
		return *value
	}
	return ""
}

func (n *Node) slicesPath() string {
	return DRAPath + "/resourceslices?fieldSelector=spec.nodeName=" + n.Name
}

// deviceUUID asks the API server only about a new name, because tests read allocations while that server is stopped.
func (n *Node) deviceUUID(name string) (string, error) {
	if _, known := n.deviceUUIDs.Load(name); !known {
		if _, err := n.DRADevices(); err != nil {
			return "", fmt.Errorf("look up device %s: %w", name, err)
		}
	}
	value, _ := n.deviceUUIDs.Load(name)
	uuid, known := value.(string)
	if !known {
		return "", fmt.Errorf("look up device %s: no ResourceSlice has it", name)
	}
	return uuid, nil
}

// SetPrepareFault restarts the DRA driver so that preparing a claim meets a fault of the stand-in NVML, such as "9", "hang" or "2000ms".
// A delay applies only to the first claim of each GPU.
func (n *Node) SetPrepareFault(fault string) (remove func()) {
	n.t.Helper()
	const faults = "/etc/nvml-standin-plugin/faults"
	// The driver prepares from a cache that it fills when it starts. It ignores this failure, and starts with an empty cache.
	n.WriteFile(faults, "nvmlInit * 9\n")
	n.Exec("systemctl", "restart", DRADriverUnit)
	n.WriteFile(faults, "nvmlInit * "+fault+"\n")
	return func() { n.WriteFile(faults, "") }
}

// ClaimPath returns a ResourceClaim's path on the API server.
func ClaimPath(namespace, name string) string { return claimsPath(namespace) + "/" + name }

func claimsPath(namespace string) string {
	return DRAPath + "/namespaces/" + namespace + "/resourceclaims"
}

// Claims returns the ResourceClaims of a namespace. A cluster that does not serve DRA has none.
func (n *Node) Claims(namespace string) ([]resourcev1.ResourceClaim, error) {
	var list resourcev1.ResourceClaimList
	err := n.API(http.MethodGet, claimsPath(namespace), nil, &list)
	if errors.Is(err, ErrNotFound) {
		return nil, nil
	}
	return list.Items, err
}

// SlaveClaims returns the ResourceClaims of the whole cluster's slave pods.
func (n *Node) SlaveClaims() []resourcev1.ResourceClaim {
	n.t.Helper()
	claims, err := n.Claims(SlaveNamespace)
	n.must(err)
	return claims
}

// withClaimsForLimits returns a copy of the pod in which each limit of an NVIDIA resource is a claim for as many devices.
func (n *Node) withClaimsForLimits(pod *corev1.Pod) *corev1.Pod {
	n.t.Helper()
	pod = pod.DeepCopy()
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			resources := &containers[i].Resources
			for _, name := range slices.Sorted(maps.Keys(resources.Limits)) {
				kind, isNVIDIA := strings.CutPrefix(string(name), resourcePrefix)
				limit := resources.Limits[name]
				if !isNVIDIA || limit.IsZero() {
					continue
				}
				delete(resources.Limits, name)
				delete(resources.Requests, name)
				claim := corev1.PodResourceClaim{
					Name:                      fmt.Sprint("gpus-", len(pod.Spec.ResourceClaims)),
					ResourceClaimTemplateName: new(n.ensureTemplate(pod.Namespace, kind, limit.Value())),
				}
				pod.Spec.ResourceClaims = append(pod.Spec.ResourceClaims, claim)
				resources.Claims = append(resources.Claims, corev1.ResourceClaim{Name: claim.Name})
			}
		}
	}
	return pod
}

// ensureTemplate returns the name of a ResourceClaimTemplate for devices of a kind, which is "gpu" or "mig-PROFILE". Pods share it.
func (n *Node) ensureTemplate(namespace, kind string, count int64) string {
	n.t.Helper()
	request := &resourcev1.ExactDeviceRequest{DeviceClassName: GPUClass, AllocationMode: resourcev1.DeviceAllocationModeExactCount, Count: count}
	if profile, isMIG := strings.CutPrefix(kind, "mig-"); isMIG {
		expression := fmt.Sprintf("device.attributes['gpu.nvidia.com'].profile == %q", profile)
		request.DeviceClassName = MIGClass
		request.Selectors = []resourcev1.DeviceSelector{{CEL: &resourcev1.CELDeviceSelector{Expression: expression}}}
	}
	template := resourcev1.ResourceClaimTemplate{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("%s-%d", kind, count)}}
	template.Spec.Spec.Devices.Requests = []resourcev1.DeviceRequest{{Name: "gpus", Exactly: request}}
	if err := n.API(http.MethodPost, DRAPath+"/namespaces/"+namespace+"/resourceclaimtemplates", &template, nil); !errors.Is(err, errConflict) {
		n.must(err)
	}
	return template.Name
}
