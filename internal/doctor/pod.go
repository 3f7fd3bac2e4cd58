package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/quota"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// pod makes a dry run of an attach on each of the pod's containers.
func (c checker) pod(ctx context.Context, req api.DoctorRequest, offered []reserve.Device) (found findings) {
	pod, exists, err := c.parts.Cluster.Pod(ctx, req.Namespace, req.Pod)
	if err != nil {
		return fail(explain(err))
	}
	containers := slices.DeleteFunc(pod.Containers, func(name string) bool { return slices.Contains(pod.Done, name) })
	if !exists || !pod.Local || pod.Terminating || len(containers) == 0 {
		containers = []string{""} // The dry run then reports what is wrong with the pod as a whole.
	}
	for _, name := range containers {
		found = append(found, c.dryRunAttach(ctx, req, name, resourceNames(offered))...)
	}
	return found
}

func (c checker) dryRunAttach(ctx context.Context, req api.DoctorRequest, container string, resources []string) (found findings) {
	who := req.Namespace + "/" + req.Pod
	if container != "" {
		who += "/" + container
	}
	var result api.Result
	var err error
	for _, resource := range resources {
		attach := api.AttachRequest{Namespace: req.Namespace, Pod: req.Pod, Container: container, Resource: resource, DryRun: true}
		if result, err = c.parts.Manager.Attach(ctx, attach); !errors.Is(err, api.ErrInsufficient) {
			break
		}
	}
	if err != nil {
		cause, remedy := explain(err)
		if errors.Is(err, api.ErrInsufficient) {
			return warn(who+" could be given a GPU, but none is free: "+cause, "see `gpuhotplugctl gpus`, and free one")
		}
		if _, exceeded := errors.AsType[*quota.Exceeded](err); exceeded {
			return warn(who+" could be given a GPU, but its quota is full: "+cause, remedy)
		}
		return fail(who+" cannot be given a GPU: "+cause, remedy)
	}
	found = ok("%s can be given a GPU", who)
	for _, w := range result.Warnings {
		found = append(found, fromWarning(w)...)
	}
	return found
}

// resourceNames returns the extended resources of the offered devices. If there are none, it returns "", which selects the default.
func resourceNames(offered []reserve.Device) (names []string) {
	for _, d := range offered {
		names = append(names, d.Resource)
	}
	if names == nil {
		return []string{""}
	}
	return slices.Compact(names)
}

// podGPUs checks the GPUs that the pod has: those that were hot-plugged, and those that the kubelet allocated at its start.
func (c checker) podGPUs(ctx context.Context, req api.DoctorRequest, inventory []device.GPU) (found findings) {
	all, err := c.readAssignments(ctx)
	if err != nil {
		return fail(explain(err))
	}
	hotPlugged := map[target.Target][]string{}
	for _, g := range all.ofPod(req.Namespace, req.Pod, inventory) {
		if g.hotPlugged() {
			hotPlugged[g.target] = append(hotPlugged[g.target], g.gpu.UUID)
		}
		if !slices.ContainsFunc(inventory, g.is) {
			found = append(found, fail(fmt.Sprintf("%v, which does not answer the driver", g), checkDriver)...)
		} else {
			found = append(found, c.verify(ctx, g).or(ok("%v, and can open it", g))...)
		}
	}
	for t, uuids := range hotPlugged {
		found = append(found, c.advice(ctx, t, uuids)...)
	}
	return found.or(ok("%s/%s has no GPU", req.Namespace, req.Pod))
}

// advice reports what keeps CUDA from using GPUs that the container can open. It skips a container that
// cannot be inspected, because verify has reported that already.
func (c checker) advice(ctx context.Context, t target.Target, uuids []string) (found findings) {
	container, running, _ := c.parts.Runtime.Running(ctx, t)
	if !running {
		return nil
	}
	if ref, err := c.parts.Host.Locate(container.ID, container.PID); err == nil {
		for _, w := range c.parts.Host.Files(c.finder.Find).Advice(ref, uuids) {
			// That warning holds only right after an attach. By now, the processes may have started after the attach.
			if w.Code != api.WarnRestartCUDA {
				w.Message = t.String() + ": " + w.Message
				found = append(found, fromWarning(w)...)
			}
		}
	}
	return found
}

// fromWarning converts a warning of attach into a finding. Like an error, a warning ends with its next step.
func fromWarning(w api.Warning) findings {
	return warn(explain(api.Errorf(api.ErrUnsupported, "%s", w.Message)))
}
