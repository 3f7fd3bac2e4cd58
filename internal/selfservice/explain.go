package selfservice

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
)

// Explain says why a pod does not have the GPUs that its annotations request. The result is empty if nothing is wrong.
// Unlike an Event, it is also available while self-service is off.
func (s *Service) Explain(pod *corev1.Pod) (reasons []string) {
	if pod.Namespace == kube.SlaveNamespace {
		return nil // These annotations are the daemon's own.
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	state := desiredStateOf(pod)
	if state.hint != "" {
		reasons = append(reasons, state.hint)
	}
	if !s.On() && state.hasRequest() {
		return append(reasons, "its annotations are ignored, because no namespace is allowed under [self_service] on this node")
	}
	if err := s.watchFailure(); err != nil && state.hasRequest() {
		reasons = append(reasons, "its annotations may not be served: "+err.Error())
	}
	if state = s.applyPolicy(state); state.refusal != "" {
		reasons = append(reasons, "its annotations are refused: "+state.refusal)
	}
	if w := s.workers[string(pod.UID)]; w != nil {
		switch e := w.progress.current(); e.Reason {
		case annotation.ReasonRefused:
			reasons = append(reasons, "its annotations are refused: "+e.Message)
		case annotation.ReasonWaiting, annotation.ReasonFailed:
			if e.Request.Final {
				return append(reasons, "its request has failed: "+e.Message)
			}
			reasons = append(reasons, "its annotations are not served yet: "+e.Message)
		}
	}
	return reasons
}
