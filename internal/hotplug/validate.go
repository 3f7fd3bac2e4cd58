package hotplug

import (
	"errors"
	"strings"
	"time"
	"unicode"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// The limits of a request, all far above real use.
const (
	maxGPUs     = 1024
	maxIDLength = 128
	maxGrace    = 24 * time.Hour
	maxSpan     = 366 * 24 * time.Hour
)

const (
	defaultNamespace = "default"
	defaultGrace     = 10 * time.Second
)

func invalid(format string, args ...any) error { return api.Errorf(api.ErrInvalid, format, args...) }

func validateAttach(req api.AttachRequest) error {
	switch {
	case req.Pod == "":
		return invalid("pod is missing: name the pod that is to get the GPUs")
	case req.GPUs != nil && req.Count != nil:
		return invalid("gpus names the GPUs, so it takes no count: leave out one or the other")
	case req.GPUs != nil && (len(req.GPUs) == 0 || len(req.GPUs) > maxGPUs):
		return invalid("gpus has %d entries: name 1 to %d, or leave it out to get any", len(req.GPUs), maxGPUs)
	case req.Count != nil && (*req.Count < 1 || *req.Count > maxGPUs):
		return invalid("count is %d: ask for 1 to %d GPUs, and use detach to give some back", *req.Count, maxGPUs)
	case req.DeviceClass != "" && len(validation.IsDNS1123Subdomain(req.DeviceClass)) > 0:
		return invalid("%.80q is not the name of a DeviceClass: choose one from `kubectl get deviceclasses`", req.DeviceClass)
	case req.IdlePolicy != "" && req.IdlePolicy != api.IdleUnheld && req.IdlePolicy != api.IdleCompute:
		return invalid("%.40q is not an idle policy: use %s or %s", req.IdlePolicy, api.IdleUnheld, api.IdleCompute)
	case req.IdlePolicy != "" && req.Idle == nil:
		return invalid("an idle policy needs an idle time: give one, such as 15m")
	}
	return errors.Join(validateSpan("wait", &req.Wait, 0), validateSpan("ttl", req.TTL, time.Second), validateSpan("idle", req.Idle, time.Second),
		validateNames(req.Namespace, req.Pod, req.Container), validateID("podUID", req.PodUID), validateID("requestID", req.RequestID))
}

func validateDetach(req api.DetachRequest) error {
	forPod := req.Namespace != "" || req.Pod != "" || req.Container != "" || req.GPUs != nil
	switch {
	case req.All && (forPod || req.IDs != nil || req.PodUID != ""):
		return invalid("all empties the whole node: leave out namespace, pod, container, podUID, gpus and ids, or leave out all")
	case req.IDs != nil && forPod:
		return invalid("ids name attachments by themselves: leave out namespace, pod, container and gpus, or leave out ids")
	case !req.All && req.IDs == nil && req.Pod == "":
		return invalid("nothing is named: give a pod, or ids, or all")
	case req.GPUs != nil && len(req.GPUs) == 0:
		return invalid("gpus is empty: name at least one, or leave it out to detach all of the pod's")
	case req.IDs != nil && len(req.IDs) == 0:
		return invalid("ids is empty: name at least one attachment")
	case len(req.GPUs)+len(req.IDs) > maxGPUs:
		return invalid("more than %d GPUs are named: name fewer", maxGPUs)
	case *req.Grace < 0 || time.Duration(*req.Grace) > maxGrace:
		return invalid("grace is %v: give 0s to %v", time.Duration(*req.Grace), maxGrace)
	}
	return errors.Join(validateNames(req.Namespace, req.Pod, req.Container), validateID("podUID", req.PodUID), validateID("requestID", req.RequestID))
}

func validateScale(req api.ScaleRequest) error {
	switch {
	case req.Count == nil:
		return invalid("count is missing: say how many hot-plugged GPUs the container is to have")
	case *req.Count < 0 || *req.Count > maxGPUs:
		return invalid("count is %d: ask for 0 to %d GPUs", *req.Count, maxGPUs)
	}
	return errors.Join(validateAttach(attachParams(req)), validateDetach(api.DetachRequest{Pod: req.Pod, Grace: req.Grace}))
}

func validateMove(req api.MoveRequest) error {
	if req.From.Pod == "" || req.To.Pod == "" {
		return invalid("a pod is missing: name one in both from and to")
	}
	return errors.Join(validateDetach(detachParams(req)), validateNames(req.To.Namespace, req.To.Pod, req.To.Container), validateID("podUID", req.To.PodUID))
}

func validateRenew(req api.RenewRequest) error {
	if req.Pod == "" {
		return invalid("pod is missing: name the pod whose leases are to be renewed")
	}
	return errors.Join(validateSpan("ttl", &req.TTL, time.Second),
		validateNames(req.Namespace, req.Pod, req.Container), validateID("podUID", req.PodUID), validateID("requestID", req.RequestID))
}

func validateSpan(field string, span *api.Duration, least time.Duration) error {
	if span != nil && (time.Duration(*span) < least || time.Duration(*span) > maxSpan) {
		return invalid("%s is %v: give %v to %.0fh", field, time.Duration(*span), least, maxSpan.Hours())
	}
	return nil
}

// validateNames checks the names that are set, before they go into a URL, a label or a selector.
func validateNames(namespace, pod, container string) error {
	check := func(what, name string, problems func(string) []string) error {
		if name == "" || len(problems(name)) == 0 {
			return nil
		}
		return invalid("%.80q is not a valid %s name: write it as kubectl shows it", name, what)
	}
	return errors.Join(
		check("namespace", namespace, validation.IsDNS1123Label),
		check("pod", pod, validation.IsDNS1123Subdomain),
		check("container", container, validation.IsDNS1123Label))
}

func validateID(field, id string) error {
	if len(id) > maxIDLength || strings.ContainsFunc(id, func(r rune) bool { return r == unicode.ReplacementChar || !unicode.IsPrint(r) }) {
		return invalid("%s must be printable text of at most %d bytes", field, maxIDLength)
	}
	return nil
}
