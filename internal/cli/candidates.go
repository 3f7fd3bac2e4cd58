package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
)

// commandLine is a command line whose last word is being completed.
// Its methods ignore the errors of calls to the daemon, and then return no choices.
type commandLine struct {
	ctx    context.Context
	client *api.Client
	cmd    *cobra.Command
	args   []string
	word   string
}

func (l commandLine) namespace() string {
	namespace, _ := l.cmd.Flags().GetString("namespace")
	return namespace
}

func (l commandLine) podCount() int { return strings.Count(l.cmd.Use, "POD") }

// needsGPUs reports whether the nth POD argument must be a pod that has hot-plugged GPUs.
func (l commandLine) needsGPUs(n int) bool {
	return n == 0 && slices.Contains([]string{"detach", "move", "renew", "list"}, l.cmd.Name())
}

// candidates returns the containers that the nth POD argument can refer to.
func (l commandLine) candidates(n int) (refs []api.ContainerRef) {
	if !l.needsGPUs(n) {
		running, _ := l.client.Containers(l.ctx)
		return running.Containers
	}
	for _, a := range l.attachments() {
		refs = append(refs, api.ContainerRef{Namespace: a.Namespace, Pod: a.Pod, Container: a.Container})
	}
	return refs
}

func (l commandLine) attachments() []api.Attachment {
	list, _ := l.client.List(l.ctx, api.ListRequest{})
	return list.Attachments
}

// allows reports whether a pod matches the nth POD argument. Until that argument is typed, only -n must match.
func (l commandLine) allows(n int, namespace, pod string) bool {
	if n < 0 || n >= len(l.args) {
		return l.namespace() == "" || l.namespace() == namespace
	}
	// This does not ask the daemon whether a prefix such as pod/ is a namespace, and allows both meanings.
	prefix, name, qualified := strings.Cut(l.args[n], "/")
	if !qualified {
		prefix, name = "", prefix
	}
	return name == pod && (prefix == namespace || (!qualified || console.IsPodKind(prefix)) && cmp.Or(l.namespace(), "default") == namespace)
}

func (l commandLine) pods() (choices []string) {
	n := len(l.args)
	if n >= l.podCount() {
		return nil
	}
	for _, c := range l.candidates(n) {
		switch {
		case !l.allows(n, c.Namespace, c.Pod):
		case c.Namespace == cmp.Or(l.namespace(), "default") && strings.HasPrefix(c.Pod, l.word):
			choices = append(choices, c.Pod)
		default:
			choices = append(choices, c.Namespace+"/"+c.Pod)
		}
	}
	return choices
}

func (l commandLine) namespaces() (choices []string) {
	for _, c := range l.candidates(0) {
		choices = append(choices, c.Namespace)
	}
	return choices
}

func (l commandLine) containers(n int) (choices []string) {
	for _, c := range l.candidates(n) {
		if l.allows(n, c.Namespace, c.Pod) {
			choices = append(choices, c.Container)
		}
	}
	return choices
}

// gpus completes the last entry of a list with UUIDs, or with indexes once a digit has been typed.
func (l commandLine) gpus() (choices []string) {
	earlier := l.word[:strings.LastIndex(l.word, ",")+1]
	_, notIndex := strconv.Atoi(l.word[len(earlier):])
	for _, gpu := range l.gpuCandidates() {
		name := gpu.UUID
		if notIndex == nil {
			name = strconv.Itoa(gpu.Index)
		}
		if !slices.Contains(strings.Split(earlier, ","), name) {
			choices = append(choices, fmt.Sprintf("%s%s\tGPU %d, %s", earlier, name, gpu.Index, render.Escape(gpu.Name)))
		}
	}
	return choices
}

// gpuCandidates returns the pod's GPUs for a command that takes GPUs away. For other commands it returns
// the free GPUs, and with --wait also the GPUs that may become free.
func (l commandLine) gpuCandidates() (gpus []api.GPU) {
	if l.needsGPUs(0) {
		for _, a := range l.attachments() {
			if a.GPU.UUID != "" && l.allows(0, a.Namespace, a.Pod) {
				gpus = append(gpus, a.GPU)
			}
		}
		return gpus
	}
	all, _ := l.client.GPUs(l.ctx)
	for _, gpu := range all.GPUs {
		if gpu.State == api.GPUFree || l.cmd.Flags().Changed("wait") && gpu.State != api.GPUUnavailable {
			gpus = append(gpus, gpu.GPU)
		}
	}
	return gpus
}

func (l commandLine) ids() (choices []string) {
	for _, a := range l.attachments() {
		choices = append(choices, a.ID+"\t"+render.Escape(a.Namespace+"/"+a.Pod+"/"+a.Container))
	}
	return choices
}
