package annotation

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// MaxValue is the longest value that we accept, in bytes. Kubernetes allows 256 KiB.
const MaxValue = 128

// annotations parses a pod's annotations, and keeps the first reason to refuse them.
type annotations struct {
	pod     *corev1.Pod
	refusal string
}

// Parse returns a pod's request, or an empty request and the reason why the annotations are refused.
func Parse(pod *corev1.Pod) (req Request, refusal string) {
	a := annotations{pod: pod}
	// The UID in the mirror annotation is not used, because a tenant can set it to another pod's UID.
	empty := Empty(target.Target{Namespace: pod.Namespace, Pod: pod.Name, PodUID: string(pod.UID)})
	req = empty
	if req.Count = a.count(); !req.WantsGPUs() {
		return empty, a.refusal // a mistake in another annotation must not keep GPUs from being returned
	}
	if _, mirror := pod.Annotations[corev1.MirrorPodAnnotationKey]; mirror {
		return empty, "a static pod cannot request GPUs by annotation: run `gpuhotplugctl attach` on its node"
	}
	req.Target.Container = a.container()
	req.ID, _ = a.value(RequestID)
	req.TTL, req.Idle, req.IdlePolicy = a.duration(TTL), a.duration(Idle), a.idlePolicy()
	req.Wait = a.wait()
	if a.refusal != "" {
		return empty, a.refusal
	}
	return req, ""
}

func (a *annotations) refuse(key, format string, args ...any) {
	a.refusal = cmp.Or(a.refusal, DescribeRefusal(key, a.pod.Annotations[key], format, args...))
}

// DescribeRefusal starts a message with the annotation that it is about.
func DescribeRefusal(key, value, format string, args ...any) string {
	return fmt.Sprintf("%s=%.40q ", key, value) + fmt.Sprintf(format, args...)
}

func (a *annotations) value(key string) (text string, set bool) {
	text, set = a.pod.Annotations[key]
	text = strings.TrimSpace(text)
	if len(text) > MaxValue || strings.ContainsFunc(text, func(r rune) bool { return r == unicode.ReplacementChar || !unicode.IsPrint(r) }) {
		a.refuse(key, "is too long or not printable: write at most %d bytes of plain text", MaxValue)
		return "", false
	}
	return strings.Clone(text), set // the copy does not keep a long run of trimmed spaces in memory
}

func (a *annotations) count() Value[int] {
	text, set := a.value(GPUs)
	if set && (text == "" || strings.Trim(text, "0123456789") != "") {
		a.refuse(GPUs, `is not a count: write a whole number, such as "1"`)
		return Value[int]{}
	}
	count, _ := strconv.Atoi(text) // a number that overflows becomes the largest int
	return Value[int]{text, count}
}

// container resolves the target container here, so that the container that is checked against the pod's limit
// is also the one that gets the GPUs.
func (a *annotations) container() string {
	pod := kube.Describe(a.pod, "")
	name, _ := a.value(Container)
	switch {
	case slices.Contains(pod.Containers, name) || slices.Contains(pod.Init, name):
		return name
	case name != "":
		a.refuse(Container, "is not a container of this pod: choose one of %s", strings.Join(pod.Containers, ", "))
	case pod.Main() != "":
		return pod.Main()
	default:
		a.refuse(GPUs, "does not say for which container: set %s to one of %s", Container, strings.Join(pod.Containers, ", "))
	}
	return ""
}

func (a *annotations) idlePolicy() api.IdlePolicy {
	text, _ := a.value(IdlePolicy)
	policy := api.IdlePolicy(text)
	if policy != "" && policy != api.IdleUnheld && policy != api.IdleCompute {
		a.refuse(IdlePolicy, "is not an idle policy: use %s or %s", api.IdleUnheld, api.IdleCompute)
	}
	return policy
}

func (a *annotations) duration(key string) Value[time.Duration] {
	text, _ := a.value(key)
	d, err := api.ParseDuration(text)
	if text != "" && (err != nil || d != 0 && (d < target.ShortestTerm || d > target.LongestTerm)) {
		a.refuse(key, `is not a duration from a second to a year: write it like "90s", "15m" or "48h"`)
	}
	return Value[time.Duration]{text, d}
}

func (a *annotations) wait() Value[time.Duration] {
	text, _ := a.value(Wait)
	d, err := api.ParseDuration(text)
	if text != "" && (err != nil || d < 0 || d > target.LongestTerm) {
		a.refuse(Wait, `is not a duration of at most a year: write it like "0", "90s" or "15m"`)
	}
	return Value[time.Duration]{text, d}
}

// IDs returns the pod's request ID and reply ID, whatever its other annotations say. An ID that is not valid is empty.
func IDs(pod *corev1.Pod) (requestID, replyID string) {
	a := annotations{pod: pod}
	requestID, _ = a.value(RequestID)
	replyID, _ = a.value(ReplyID)
	return requestID, replyID
}
