package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// pod tries an attach, as a dry run, on each of the pod's containers.
func (e *exam) pod(ctx context.Context) (found findings) {
	pod, exists, err := e.Cluster.Pod(ctx, e.req.Namespace, e.req.Pod)
	if err != nil {
		return fail(explain(err))
	}
	containers := slices.DeleteFunc(pod.Containers, func(name string) bool { return slices.Contains(pod.Done, name) })
	if !exists || !pod.Local || pod.Terminating || len(containers) == 0 {
		containers = []string{""} // the dry run says what is wrong with the pod as a whole
	}
	for _, name := range containers {
		found = append(found, e.rehearse(ctx, name)...)
	}
	return found
}

func (e *exam) rehearse(ctx context.Context, container string) (found findings) {
	who := e.req.Namespace + "/" + e.req.Pod
	if container != "" {
		who += "/" + container
	}
	var result api.Result
	var err error
	for _, resource := range e.resources() {
		req := api.AttachRequest{Namespace: e.req.Namespace, Pod: e.req.Pod, Container: container, Resource: resource, DryRun: true}
		if result, err = e.Manager.Attach(ctx, req); !errors.Is(err, api.ErrInsufficient) {
			break
		}
	}
	if err != nil {
		cause, remedy := explain(err)
		if errors.Is(err, api.ErrInsufficient) {
			return warn(who+" could be given a GPU, but none is free: "+cause, "see `gpuhotplugctl gpus`, and free one")
		}
		return fail(who+" cannot be given a GPU: "+cause, remedy)
	}
	found = ok("%s can be given a GPU", who)
	for _, w := range result.Warnings {
		found = append(found, relay(w)...)
	}
	return found
}

// resources returns the names that GPUs are offered under, or "" for the only one.
func (e *exam) resources() (names []string) {
	for _, d := range e.offered {
		names = append(names, d.Resource)
	}
	if names == nil {
		return []string{""}
	}
	return slices.Compact(names)
}

// podGPUs checks what the pod has: what was hot-plugged, and what the kubelet gave it at its start.
func (e *exam) podGPUs(ctx context.Context) (found findings) {
	has, err := e.holdings(ctx)
	if err != nil {
		return fail(explain(err))
	}
	plugged := map[target.Target][]string{}
	for _, h := range has.ofPod(e.req.Namespace, e.req.Pod, e.inventory) {
		if h.ID != "" {
			plugged[h.Target] = append(plugged[h.Target], h.GPU.UUID)
		}
		if !slices.ContainsFunc(e.inventory, h.isOf) {
			found = append(found, fail(fmt.Sprintf("%v, which does not answer the driver", h), checkDriver)...)
		} else {
			found = append(found, e.verify(ctx, h).or(ok("%v, and can open it", h))...)
		}
	}
	for t, uuids := range plugged {
		found = append(found, e.advice(ctx, t, uuids)...)
	}
	return found.or(ok("%s/%s has no GPU", e.req.Namespace, e.req.Pod))
}

// advice says what keeps CUDA from GPUs that the container can open. One that cannot be reached has been reported.
func (e *exam) advice(ctx context.Context, t target.Target, uuids []string) (found findings) {
	c, running, _ := e.Runtime.Running(ctx, t)
	if !running {
		return nil
	}
	if ref, err := e.Host.Locate(c.ID, c.PID); err == nil {
		for _, w := range e.Host.Files(e.finder.Find).Advice(ref, uuids) {
			if w.Code != api.WarnRestartCUDA { // by now, those processes may be younger than the attach
				w.Message = t.String() + ": " + w.Message
				found = append(found, relay(w)...)
			}
		}
	}
	return found
}

// relay makes a finding of one of attach's warnings, which end in their next step as errors do.
func relay(w api.Warning) findings {
	return warn(explain(api.Errorf(api.ErrUnsupported, "%s", w.Message)))
}
