package ondemand

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/quota"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// The daemon's own messages are for operators, and can name other tenants' pods. This file decides what a tenant may read.

var errTooFast = refuse(api.ErrDenied, "this container attaches and detaches GPUs too often: retry in a few seconds")

// redactError words an error for a program in the container. The audit log has the original.
func redactError(err error) error {
	if err == nil {
		return nil
	} else if own, ok := errors.AsType[redactedError](err); ok {
		return own.error
	} else if exceeded, ok := errors.AsType[*quota.Exceeded](err); ok {
		return exceeded
	}
	const seeEvents = "the pod's Events or the node's administrator can say why"
	switch failure := api.AsError(err); {
	case errors.Is(err, context.DeadlineExceeded) && failure.Kind == api.ErrInternal, failure.Kind == api.ErrUnavailable:
		return api.Errorf(api.ErrUnavailable, "the node cannot change the container's GPUs right now: retry; %s", seeEvents)
	case failure.Kind == api.ErrInsufficient:
		return api.Errorf(api.ErrInsufficient, "no GPU became free in time: try again later, or wait longer with GPUHOTPLUG_WAIT or --wait")
	case failure.Kind == api.ErrBusy:
		return api.Errorf(api.ErrBusy, "the GPU is in use%s: end that, or use `gpu detach --force`", byProcesses(failure.Processes))
	case failure.Kind == api.ErrNotFound:
		return api.Errorf(api.ErrNotFound, "the pod is ending, and gets no more GPUs")
	default:
		return api.Errorf(failure.Kind, "the node has refused the request: %s", seeEvents)
	}
}

// redactedError is an error that was worded for the container already.
type redactedError struct{ error }

func refuse(kind api.Kind, format string, args ...any) error {
	return redactedError{api.Errorf(kind, format, args...)}
}

// byProcesses names holders by the PIDs that the container sees. Holders are always in the caller's own pod.
func byProcesses(holders []api.Process) string {
	var names []string
	for _, h := range holders[:min(len(holders), 5)] {
		if h.Foreign {
			names = append(names, "another container of the pod")
		} else {
			names = append(names, fmt.Sprintf("PID %d (%s)", h.ContainerPID, h.Command))
		}
	}
	if len(names) == 0 {
		return ""
	}
	return " by " + strings.Join(slices.Compact(names), ", ")
}

// ownWarnings keeps the warnings that are known to be only about the container itself.
func ownWarnings(warnings []api.Warning) []api.Warning {
	return slices.DeleteFunc(slices.Clone(warnings), func(w api.Warning) bool {
		return !slices.Contains([]string{api.WarnNoDriverFiles, api.WarnDriverShadowed, api.WarnLoaderCache, api.WarnMissingCapability, api.WarnHiddenGPU}, w.Code)
	})
}

// withoutSlavePods never returns nil, so that JSON shows an empty list as [].
func withoutSlavePods(list []api.Attachment) []api.Attachment {
	return append([]api.Attachment{}, target.WithoutSlavePods(list)...)
}
