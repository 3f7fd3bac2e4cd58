package annotation

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podapi"
)

const keyPrefix = "gpuhotplug.io/"

// ourKey also matches keys such as gpu-hotplug.io/gpus, gpuhotplug/gpus and gpuhotplug.io.gpus. Its group is the key's name.
var ourKey = regexp.MustCompile(`^gpu[-_]?hot[-_]?plug(?:\.[a-z]+)?[/.]([^/]+)$`)

// Hint says which key of a pod was probably meant as a request, and has no effect. It reports one mistake at a time.
// The key stays ignored, because a later release may define it.
func Hint(pod *corev1.Pod) string {
	keys := append(RequestKeys(), ReplyID)
	for _, key := range slices.Sorted(maps.Keys(pod.Annotations)) {
		match := ourKey.FindStringSubmatch(strings.ToLower(key))
		if match == nil || slices.Contains(keys, key) {
			continue
		}
		meant, distance := advice.NearestWord(keyPrefix+match[1], append(keys, podapi.Resource))
		switch {
		case meant == podapi.Resource && distance <= 2:
			return fmt.Sprintf("the annotation %.80q has no effect: put %s under the container's resources.limits", key, meant)
		case distance <= 2:
			return fmt.Sprintf("the annotation %.80q has no effect: rename it to %s", key, meant)
		}
		return fmt.Sprintf("the annotation %.80q has no effect: use one of %s", key, strings.Join(keys, ", "))
	}
	for _, key := range keys {
		_, labelled := pod.Labels[key]
		if _, annotated := pod.Annotations[key]; labelled && !annotated {
			return fmt.Sprintf("the label %s has no effect: make it an annotation", key)
		}
	}
	return ""
}
