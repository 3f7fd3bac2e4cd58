package selfservice

import (
	"fmt"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// namespaceSelection is what the watch of namespaces has found.
type namespaceSelection struct {
	selector string
	// names has the namespaces that the selector matches. watchErr says why that set may be out of date.
	names    map[string]bool
	watchErr error
}

// under discards what was found for another selector, since the watch follows a reload only a moment later.
func (n namespaceSelection) under(settings config.SelfService) namespaceSelection {
	switch settings.NamespaceSelector {
	case "":
		return namespaceSelection{}
	case n.selector:
		return n
	}
	return namespaceSelection{watchErr: errNotListed}
}

// applyPolicy refuses requests that are over a limit, or from namespaces that are not allowed. Any pod may still return its GPUs.
// Pods that are no longer allowed their GPUs keep them, so that a mistake in the config file or in a label ends nobody's work.
// The caller holds s.mu.
func (s *Service) applyPolicy(state desiredState) desiredState {
	settings := s.settings()
	if refusal := checkLimits(state.request, settings); refusal != "" && state.action == actionServe {
		state.action, state.refusal, state.refusalKind = actionIgnore, refusal, api.ErrDenied
	}
	name, selected := state.request.Target.Namespace, s.selected.under(settings)
	listed := selected.watchErr == nil || selected.names != nil
	switch {
	case !state.hasRequest() || slices.Contains(settings.Namespaces, name):
	case listed && !selected.names[name], name == kube.SlaveNamespace, name == kube.SystemNamespace:
		state.action, state.refusalKind = actionCancel, api.ErrDenied
		state.refusal = fmt.Sprintf("namespace %s may not ask for GPUs on this node: ask an administrator to allow it under [self_service]", name)
	case selected.watchErr != nil && state.action == actionServe:
		state.action = actionIgnore
	}
	return state
}
