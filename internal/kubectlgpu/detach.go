package kubectlgpu

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
)

const detachHelp = `Return the GPUs that a pod has from attach or from its annotations, and withdraw its request if that is waiting.
If a process holds one of the GPUs, all of them stay attached, and the command names the process and exits with status 5.

` + podHelp + `

A dry run shows which GPUs would go, and checks that you may change the pod. It cannot tell whether a process holds a GPU.`

func (a *app) detachCommand() *cobra.Command {
	var (
		container    string
		dryRun       bool
		replyTimeout time.Duration
	)
	cmd := &cobra.Command{
		Use:     "detach POD",
		Short:   "Return a pod's GPUs",
		Long:    detachHelp,
		Example: "  kubectl gpu detach notebook\n  kubectl gpu detach notebook --dry-run",
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := cmd.Context()
			c, pod, err := a.findPod(ctx, args, container)
			if err != nil {
				return err
			}
			objects, objectsErr := c.attachmentsOf(ctx, pod)
			// The annotation can name another container than the one that still has its GPUs.
			elsewhere := slices.ContainsFunc(objects, func(o attachment) bool {
				return o.Source == api.SourceAnnotation && container != "" && o.Container != container
			})
			objects = inContainer(objects, container)
			switch {
			case dryRun && objectsErr != nil:
				return objectsErr
			case elsewhere, !mayHaveRequest(pod, container, objects, objectsErr):
				return a.nothingToDetach(pod, withoutMessages(objects))
			case dryRun:
				return a.planDetach(ctx, c, pod, objects)
			case pod.Spec.NodeName == "" || kube.Describe(pod, "").Finished: // no node would reply
				e := editor{cluster: c, pod: pod}
				if err := e.patch(ctx, func() (request, error) { return request{}, nil }); err != nil {
					return err
				}
				return a.nothingToDetach(pod, nil)
			}
			x, err := a.begin(ctx, c, pod, replyTimeout)
			if err != nil {
				return err
			}
			outcome, leave, err := x.detach(ctx)
			if err == nil && len(outcome.Result.Attachments) == 0 {
				if err := x.end(ctx, leave); err != nil {
					return err
				}
				if _, asked := pod.Annotations[annotation.GPUs]; !asked {
					return a.nothingToDetach(pod, outcome.Attachments)
				}
				a.Notef("The pod's request was removed.")
				a.printNothingDetached(pod, outcome.Attachments)
				return nil
			}
			if err = a.conclude(ctx, x, outcome.Result, leave, err); err == nil {
				a.noteOthers(pod, outcome.Attachments)
			}
			return err
		},
	}
	cmd.Flags().StringVarP(&container, "container", "c", "", "detach only from the container with this `name`")
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "show what would happen, and change nothing")
	addReplyTimeout(cmd, &replyTimeout)
	return cmd
}

// mayHaveRequest is false if it is certain that a detach would change nothing, so that the node need not be asked.
func mayHaveRequest(pod *corev1.Pod, container string, objects []attachment, objectsErr error) bool {
	if slices.ContainsFunc(objects, func(o attachment) bool { return o.Source == api.SourceAnnotation }) {
		return true
	}
	_, asks := pod.Annotations[annotation.GPUs]
	return (asks || objectsErr != nil) && (container == "" || container == chooseContainer(pod, ""))
}

// detach removes the pod's request. It also returns the request to leave on the pod.
func (x *exchange) detach(ctx context.Context) (outcome reply, leave request, err error) {
	original := x.request
	outcome, err = x.submit(ctx, request{})
	_, asked := original[annotation.GPUs]
	switch {
	case errors.Is(err, api.ErrBusy) && asked: // otherwise the GPUs would go by surprise, whenever their holders exit
		return outcome, withCurrentCount(original, outcome), fmt.Errorf("nothing was detached: %w, then retry", err)
	case err != nil && len(x.request) == 0 && !errors.Is(err, errChanged) && !errors.Is(err, api.ErrNotFound) && x.replyID != "":
		err = fmt.Errorf("%w; the pod no longer asks for GPUs, so the node takes them back as soon as it can", err)
	}
	return outcome, x.request, err
}

func (a *app) planDetach(ctx context.Context, c *cluster, pod *corev1.Pod, objects []attachment) error {
	if _, err := c.patchRequest(ctx, pod, request{}, true); err != nil {
		return err
	}
	var planned api.Result
	for _, o := range objects {
		if o.Source == api.SourceAnnotation && o.State != gpuattachment.StateWaiting {
			o.State = api.StatePlanned
			planned.Attachments = append(planned.Attachments, o.Attachment)
		}
	}
	a.printResult(planned)
	a.noteOthers(pod, withoutMessages(objects))
	a.Notef("Dry run: the pod's request would be removed, and nothing was changed.")
	return nil
}

// nothingToDetach fails if the pod has GPUs that this command cannot return.
func (a *app) nothingToDetach(pod *corev1.Pod, has []api.Attachment) error {
	if why := describeOthers(pod, has); why != "" {
		return api.Errorf(api.ErrDenied, "nothing was detached: %s", why)
	}
	a.printNothingDetached(pod, nil)
	return nil
}

func (a *app) printNothingDetached(pod *corev1.Pod, has []api.Attachment) {
	a.printResult(api.Result{})
	a.Notef("No hot-plugged GPUs to detach.")
	a.noteOthers(pod, has)
}

func (a *app) noteOthers(pod *corev1.Pod, has []api.Attachment) {
	if why := describeOthers(pod, has); why != "" {
		a.Notef("note: %s", why)
	}
}

// describeOthers says who controls the GPUs that a pod did not get by annotation. It returns "" if there are none.
func describeOthers(pod *corev1.Pod, has []api.Attachment) string {
	for _, a := range has {
		switch {
		case annotation.IsLeaving(a.State) || a.State == gpuattachment.StateWaiting:
		case a.Source == api.SourceSocket:
			return fmt.Sprintf("container %s has a GPU from an operator, which only `gpuhotplugctl` on node %s can change", a.Container, pod.Spec.NodeName)
		case a.Source == api.SourcePod:
			return fmt.Sprintf("container %s has an on-demand GPU, which the command `gpu` in that container controls", a.Container)
		}
	}
	return ""
}
