package selfservice

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// action says what to do with a pod's request, and with an earlier request that is still pending.
type action int

const (
	// actionServe replaces the earlier request with the new one.
	actionServe action = iota
	// actionIgnore drops the new request, and lets the earlier one continue.
	actionIgnore
	// actionCancel drops both requests. The pod keeps the GPUs that it has.
	actionCancel
	// actionForget cleans up after a pod that has finished or was deleted.
	actionForget
)

// desiredState is everything that a worker needs to know about its pod.
type desiredState struct {
	action  action
	request annotation.Request
	// refusal tells the pod's owner why the request is not served.
	refusal     string
	refusalKind api.Kind
	// replyID is set while a client waits for a reply.
	replyID string
	// requestID is set even if the request is refused.
	requestID string
	// hint tells the pod's owner of a key that has no effect.
	hint string
	// containerID is the ID of the target container, while the pod's status says that the container runs.
	containerID string
}

// hasRequest reports whether the pod requests GPUs, even if that request is refused.
func (state desiredState) hasRequest() bool {
	return state.request.WantsGPUs() || state.action == actionIgnore || state.action == actionCancel
}

// desiredStateOf considers only the pod. [Service.applyPolicy] then takes the settings and its namespace into account.
func desiredStateOf(pod *corev1.Pod) desiredState {
	var state desiredState
	state.request, state.refusal = annotation.Parse(pod)
	state.hint = annotation.Hint(pod)
	state.requestID, state.replyID = annotation.IDs(pod)
	switch described := kube.Describe(pod, ""); {
	case described.Finished:
		return endedState(state.request.Target)
	case described.Terminating && (state.request.WantsGPUs() || state.refusal != ""): // the pod may need its GPUs to shut down
		state.action, state.refusal = actionCancel, ""
	case state.refusal != "":
		state.action, state.refusalKind = actionIgnore, api.ErrInvalid
	}
	for _, status := range slices.Concat(pod.Status.ContainerStatuses, pod.Status.InitContainerStatuses) {
		if status.Name == state.request.Target.Container && status.State.Running != nil {
			state.containerID = status.ContainerID
		}
	}
	return state
}

// endedState is the state of a pod that has finished or was deleted.
func endedState(pod target.Target) desiredState {
	return desiredState{action: actionForget, request: annotation.Empty(pod)}
}
