package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
)

const podHelp = "POD is NAME, NAMESPACE/NAME, or pod/NAME as in kubectl. If this node has pods in a namespace called pod,\n" +
	"pod/NAME means that namespace."

// podName is a POD argument. Its namespace is empty if it names none.
type podName struct{ namespace, name string }

// parsePod reads a POD argument. The prefixes that kubectl accepts are valid names of namespaces too, so they mean a
// namespace if this node has pods in it.
func parsePod(ctx context.Context, client *api.Client, arg string) (podName, error) {
	prefix, name, qualified := strings.Cut(arg, "/")
	if !qualified {
		prefix, name = "", arg
	}
	if name == "" || strings.Contains(name, "/") || (qualified && prefix == "") {
		return podName{}, fmt.Errorf("%q is not a pod: write NAME or NAMESPACE/NAME", arg)
	}
	if console.IsPodKind(prefix) {
		isNamespace, err := hasPods(ctx, client, strings.ToLower(prefix))
		if err != nil {
			return podName{}, fmt.Errorf("cannot tell whether %q in %q is a namespace, so write the pod's name alone, with -n: %w", prefix, arg, err)
		}
		if !isNamespace {
			prefix = ""
		}
	}
	return podName{prefix, name}, nil
}

func hasPods(ctx context.Context, client *api.Client, namespace string) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	// A container that is restarting has attachments, but does not run.
	list, err := client.List(ctx, api.ListRequest{Namespace: namespace})
	if err != nil || len(list.Attachments) > 0 {
		return err == nil, err
	}
	running, err := client.Containers(ctx)
	return slices.ContainsFunc(running.Containers, func(c api.ContainerRef) bool { return c.Namespace == namespace }), err
}

// podArg returns the namespace and the name of a command's only POD. namespace is the value of -n.
func (a *app) podArg(ctx context.Context, arg, namespace string) (string, string, error) {
	if prefix, name, qualified := strings.Cut(arg, "/"); qualified && console.IsPodKind(prefix) && namespace != "" && !strings.Contains(name, "/") {
		arg = name // -n gives the namespace, so the prefix can only be the resource type, as in kubectl.
	}
	pod, err := parsePod(ctx, a.client(), arg)
	if err == nil && pod.namespace != "" && namespace != "" && pod.namespace != namespace {
		err = fmt.Errorf("%q and -n %q name different namespaces: give one", arg, namespace)
	}
	return cmp.Or(pod.namespace, namespace), pod.name, err
}
