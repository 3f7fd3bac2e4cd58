package kubectlgpu

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
)

const explainHelp = `Say why a pod has no GPU, and what to do about it. It reads the pod, its Events, GPUAttachment objects and ResourceClaims, the
namespace's quotas, and the pod's node and its ResourceSlices. It leaves out what you may not read, and changes nothing.
It exits with status 0 whatever it finds.

` + podHelp

// explanation is the result of explain.
type explanation struct {
	Namespace   string       `json:"namespace"`
	Pod         string       `json:"pod"`
	Node        string       `json:"node,omitempty"`
	Attachments []attachment `json:"attachments"`
	Findings    []finding    `json:"findings"`
	// Unchecked says what could not be read.
	Unchecked []string `json:"unchecked,omitempty"`
}

func (a *app) explainCommand() *cobra.Command {
	var container string
	cmd := &cobra.Command{
		Use:     "explain POD",
		Short:   "Say why a pod has no GPU, and what to do",
		Long:    explainHelp,
		Example: "  kubectl gpu explain notebook",
		RunE: func(cmd *cobra.Command, args []string) error {
			c, pod, err := a.findPod(cmd.Context(), args, container)
			if err != nil {
				return err
			}
			known, unchecked := c.gather(cmd.Context(), pod, container)
			if cmd.Context().Err() != nil {
				return api.Errorf(api.ErrUnavailable, "the cluster had not answered")
			}
			a.printExplanation(explanation{pod.Namespace, pod.Name, pod.Spec.NodeName, known.attachments, known.diagnose(), unchecked})
			return nil
		},
	}
	cmd.Flags().StringVarP(&container, "container", "c", "", "consider only the container with this `name`")
	return cmd
}

// gather reads what it can, and says what it could not read.
func (c *cluster) gather(ctx context.Context, pod *corev1.Pod, container string) (f facts, unchecked []string) {
	succeeded := func(what, permission string, err error) bool {
		if errors.Is(err, api.ErrDenied) {
			unchecked = append(unchecked, fmt.Sprintf("%s, because you may not %s", what, permission))
		} else if err != nil {
			unchecked = append(unchecked, fmt.Sprintf("%s: %v", what, err))
		}
		return err == nil
	}
	attachments, err := c.attachmentsOf(ctx, pod)
	f = facts{pod: pod, container: container, attachments: inContainer(attachments, container)}
	f.hasObjects = succeeded("the pod's GPUAttachment objects", "list gpuattachments", err)
	f.events, err = c.events(ctx, pod)
	f.hasEvents = succeeded("the pod's Events", "list events", err)
	f.quotas, err = list[corev1.ResourceQuota](ctx, c, collection{"resourcequotas", pod.Namespace}, selector{})
	succeeded("the namespace's quotas", "list resourcequotas", err)
	f.claims, err = c.claimsOf(ctx, pod)
	succeeded("the pod's ResourceClaims", "get resourceclaims", err)
	if pod.Spec.NodeName != "" {
		f.node, err = c.nodeOf(ctx, pod)
		succeeded("node "+pod.Spec.NodeName, "get nodes", err)
	}
	if f.node != nil && len(gpusIn(f.node.Status.Allocatable)) == 0 {
		devices, err := c.devices(ctx, f.node.Name)
		f.devices, f.hasSlices = devices[f.node.Name], succeeded("whether node "+f.node.Name+" has GPUs from DRA", "list resourceslices", err)
	}
	return f, unchecked
}

func (a *app) printExplanation(e explanation) {
	if a.IsStructured() {
		a.PrintValue(e)
		return
	}
	for i, f := range e.Findings {
		if i > 0 {
			a.Out.WriteByte('\n')
		}
		fmt.Fprintln(&a.Out, render.Escape(f.Message))
		if f.Advice != "" {
			fmt.Fprintln(&a.Out, "  What to do:", render.Escape(f.Advice))
		}
	}
	if len(e.Attachments) > 0 {
		a.Out.WriteByte('\n')
		a.Print(nil, a.attachmentRows(e.Attachments, false))
	}
	for _, what := range e.Unchecked {
		a.Notef("not checked: %s", what)
	}
}
