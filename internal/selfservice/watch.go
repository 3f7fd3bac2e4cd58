package selfservice

import (
	"context"
	"net/url"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

func (s *Service) podsOfNode(ctx context.Context) kube.Collection[corev1.Pod] {
	return kube.Collection[corev1.Pod]{
		Kind: "Pod", Path: "/api/v1/pods",
		Select: func(node string) url.Values {
			return url.Values{"fieldSelector": {fields.AndSelectors(
				fields.OneTermEqualSelector("spec.nodeName", node),
				fields.OneTermNotEqualSelector("metadata.namespace", kube.SlaveNamespace)).String()}}
		},
		Listed:  func(pods []corev1.Pod) { s.locked(func() { s.podsListed(ctx, pods) }) },
		Changed: func(pod *corev1.Pod, gone bool) { s.locked(func() { s.podChanged(ctx, pod, gone) }) },
		Broken:  func(err error) { s.locked(func() { s.watchErr = err }) },
		Resumed: func() { s.locked(func() { s.watchErr = nil; s.resync(ctx) }) },
	}
}

func (s *Service) podsListed(ctx context.Context, pods []corev1.Pod) {
	first := s.pods == nil
	s.pods, s.watchErr = map[string]desiredState{}, nil
	for _, pod := range pods {
		state := desiredStateOf(&pod)
		s.pods[string(pod.UID)] = state
		s.dispatch(ctx, state, first)
	}
	for uid, w := range s.workers {
		if _, exists := s.pods[uid]; !exists {
			w.update(endedState(w.pod))
		}
	}
	s.resync(ctx)
}

func (s *Service) podChanged(ctx context.Context, pod *corev1.Pod, gone bool) {
	state := desiredStateOf(pod)
	s.pods[string(pod.UID)] = state
	if gone {
		delete(s.pods, string(pod.UID))
		state = endedState(state.request.Target)
	}
	s.dispatch(ctx, state, false)
}

// followSettings checks every pod's request again after each reload.
func (s *Service) followSettings(ctx context.Context) {
	for {
		changed := s.config.Changed()
		s.locked(func() {
			s.dispatchAll(ctx)
			for _, w := range s.workers {
				w.settingsChanged()
			}
		})
		select {
		case <-ctx.Done():
			return
		case <-changed:
		}
	}
}

// followNamespaces watches the namespaces that the current selector matches.
func (s *Service) followNamespaces(ctx context.Context) {
	config.RunWith(ctx, s.config, func(c config.Config) string { return c.SelfService.NamespaceSelector }, func(watching context.Context, selector string) {
		if selector != "" {
			kube.Follow(watching, s.cluster, s.selectedNamespaces(ctx, selector))
			s.locked(func() { s.selected = namespaceSelection{} })
		}
	})
}

func (s *Service) selectedNamespaces(ctx context.Context, selector string) kube.Collection[corev1.Namespace] {
	change := func(edit func(*namespaceSelection)) {
		s.locked(func() {
			s.selected.selector = selector
			edit(&s.selected)
			s.dispatchAll(ctx)
		})
	}
	return kube.Collection[corev1.Namespace]{
		Kind: "Namespace", Path: "/api/v1/namespaces",
		Select: func(string) url.Values { return url.Values{"labelSelector": {selector}} },
		Listed: func(list []corev1.Namespace) {
			change(func(n *namespaceSelection) {
				n.names, n.watchErr = map[string]bool{}, nil
				for _, namespace := range list {
					n.names[namespace.Name] = true
				}
			})
		},
		Changed: func(namespace *corev1.Namespace, gone bool) {
			change(func(n *namespaceSelection) {
				if n.names[namespace.Name] = true; gone {
					delete(n.names, namespace.Name)
				}
			})
		},
		Broken:  func(err error) { change(func(n *namespaceSelection) { n.watchErr = err }) },
		Resumed: func() { change(func(n *namespaceSelection) { n.watchErr = nil }) },
	}
}

func (s *Service) dispatchAll(ctx context.Context) {
	for _, state := range s.pods {
		s.dispatch(ctx, state, false)
	}
}

// dispatch passes a pod's state to its worker, and starts one if needed.
// preexisting says that the daemon may have seen the same state before it restarted.
func (s *Service) dispatch(ctx context.Context, state desiredState, preexisting bool) {
	if !s.On() { // the workers are about to stop, and must not refuse every pod first
		return
	}
	if w := s.workers[state.request.Target.PodUID]; w != nil {
		w.update(s.applyPolicy(state))
	} else if state.hasRequest() || state.hint != "" || state.replyID != "" {
		s.startWorker(ctx, state, preexisting)
	}
}

// resync finds the pods that were deleted, or lost their annotation, while they had no worker.
func (s *Service) resync(ctx context.Context) {
	if s.watchErr != nil {
		return
	}
	for _, pod := range s.manager.AnnotatedPods() {
		state, exists := s.pods[pod.PodUID]
		if !exists {
			state = endedState(pod)
		}
		if s.workers[pod.PodUID] == nil {
			s.startWorker(ctx, state, true)
		}
	}
}

func (s *Service) startWorker(ctx context.Context, state desiredState, preexisting bool) {
	pod := state.request.Target.WholePod()
	w := newWorker(pod, s.manager, s.settings, s.record, s.eventLimiterFor(pod.Namespace))
	if preexisting {
		w.served = state.request
	}
	w.update(s.applyPolicy(state))
	s.workers[pod.PodUID] = w
	s.tasks.Go(func() {
		w.run(ctx)
		s.locked(func() { delete(s.workers, pod.PodUID) })
	})
}

func (s *Service) eventLimiterFor(namespace string) eventLimiter {
	for _, w := range s.workers {
		if w.pod.Namespace == namespace {
			return newEventLimiter(w.progress.limiter.namespace)
		}
	}
	return newEventLimiter(limiters{})
}
