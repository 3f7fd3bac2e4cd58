package kubectlgpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
)

const podHelp = "POD is NAME, pod/NAME or NAMESPACE/NAME."

// podName is a POD argument. Its namespace is empty if it names none.
type podName struct{ namespace, name string }

// parsePod reads a command's arguments. namespace is the value of -n.
func parsePod(args []string, namespace string) (podName, error) {
	if len(args) > 1 && console.IsPodKind(args[0]) {
		args = args[1:]
	}
	if len(args) == 0 {
		return podName{}, errors.New("name the pod")
	} else if len(args) > 1 {
		return podName{}, fmt.Errorf("unexpected argument %q", args[1])
	}
	prefix, name, qualified := strings.Cut(args[0], "/")
	if !qualified {
		prefix, name = "pod", args[0]
	}
	switch {
	case len(validation.IsDNS1123Subdomain(name)) > 0, len(validation.IsDNS1123Label(prefix)) > 0 && !console.IsPodKind(prefix):
		return podName{}, fmt.Errorf("%q is not a pod: write NAME, pod/NAME or NAMESPACE/NAME", args[0])
	case console.IsPodKind(prefix):
		return podName{name: name}, nil
	case slices.Contains([]string{"deploy", "deployment", "sts", "statefulset", "ds", "daemonset", "job"}, prefix):
		return podName{}, fmt.Errorf("GPUs go to a pod, and not to %s: name one of its pods, or use -n if %s is a namespace", args[0], prefix)
	case namespace != "" && namespace != prefix:
		return podName{}, fmt.Errorf("%q and -n %q name different namespaces: give one", args[0], namespace)
	}
	return podName{prefix, name}, nil
}

// findPod connects, and gets the pod that a command's arguments name. container is checked unless it is empty.
func (a *app) findPod(ctx context.Context, args []string, container string) (*cluster, *corev1.Pod, error) {
	name, err := parsePod(args, *a.kubeFlags.Namespace)
	if err != nil {
		return nil, nil, err
	}
	c, err := a.connect()
	if err != nil {
		return nil, nil, err
	}
	pod, err := c.pod(ctx, name)
	if names := containersOf(pod); err == nil && container != "" && !slices.Contains(names, container) {
		err = api.Errorf(api.ErrNotFound, "pod %s has no container %q: choose one of %s", pod.Name, container, strings.Join(names, ", "))
	}
	return c, pod, err
}

func containersOf(pod *corev1.Pod) []string {
	described := kube.Describe(pod, "")
	return slices.Concat(described.Containers, described.Init)
}

// chooseContainer returns the named container, else the one in the pod's annotation, else the pod's default one, else "".
func chooseContainer(pod *corev1.Pod, named string) string {
	if annotated := strings.TrimSpace(pod.Annotations[annotation.Container]); slices.Contains(containersOf(pod), annotated) {
		return cmp.Or(named, annotated)
	}
	return cmp.Or(named, kube.Describe(pod, "").Main())
}

// checkCanAsk fails for a pod whose annotations no node would serve.
func checkCanAsk(pod *corev1.Pod) error {
	_, static := pod.Annotations[corev1.MirrorPodAnnotationKey]
	switch described := kube.Describe(pod, ""); {
	case described.Finished || described.Terminating:
		return api.Errorf(api.ErrNotFound, "pod %s has ended or is being deleted: name a running pod", pod.Name)
	case described.Node == "":
		return api.Errorf(api.ErrNotFound, "pod %s is not on a node yet: retry once it runs, or see `%s`", pod.Name, command("explain", pod))
	case pod.Namespace == kube.SlaveNamespace:
		return api.Errorf(api.ErrInvalid, "namespace %s is for slave pods, which only reserve GPUs for other pods: name the pod that is to use the GPU", pod.Namespace)
	case static:
		return api.Errorf(api.ErrUnsupported, "pod %s is a static pod, whose annotations are not served: use `gpuhotplugctl` on its node", pod.Name)
	}
	return nil
}

// command returns a command line for a message.
func command(verb string, pod *corev1.Pod) string {
	return fmt.Sprintf("kubectl gpu %s -n %s %s", verb, pod.Namespace, pod.Name)
}
