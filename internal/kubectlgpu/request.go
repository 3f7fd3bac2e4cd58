package kubectlgpu

import (
	"crypto/rand"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// request has the annotations of a pod that make up its request.
type request map[string]string

func requestOf(pod *corev1.Pod) request {
	r := request{}
	for _, key := range annotation.RequestKeys() {
		if value, set := pod.Annotations[key]; set {
			r[key] = value
		}
	}
	return r
}

// with returns a copy in which key has a value. An empty value removes the key.
func (r request) with(key, value string) request {
	changed := request{}
	maps.Copy(changed, r)
	if changed[key] = value; value == "" {
		delete(changed, key)
	}
	return changed
}

// withDurations returns a copy that has the values of those duration flags that were given. Each flag is named as its annotation is.
func (r request) withDurations(cmd *cobra.Command, keys ...string) (request, error) {
	for _, key := range keys {
		_, flag, _ := strings.Cut(key, "/")
		given := console.OptionalDuration(cmd, flag)
		if given == nil {
			continue
		}
		d := time.Duration(*given)
		if d < 0 || d > target.LongestTerm || d != 0 && d < target.ShortestTerm && key != annotation.Wait {
			return nil, fmt.Errorf("--%s is %v: give 0, or from a second to a year", flag, d)
		}
		r = r.with(key, d.String())
	}
	return r, nil
}

func newID() string { return strings.ToLower(rand.Text()[:16]) }
