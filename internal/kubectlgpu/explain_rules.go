package kubectlgpu

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/ondemand/podapi"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
)

// This file and history.go have the rules of explain. They do no I/O.

// facts are what the API server has told us about a pod.
type facts struct {
	pod *corev1.Pod
	// container is empty for the whole pod.
	container   string
	attachments []attachment
	// events are the daemon's, oldest first.
	events                []corev1.Event
	hasObjects, hasEvents bool
	quotas                []corev1.ResourceQuota
	// node is nil if it cannot be read.
	node *corev1.Node
	// devices are the node's DRA devices. They are read only if the device plugin has no healthy GPU there, and hasSlices says that they were.
	devices   []device
	hasSlices bool
	// claims has those of the pod's ResourceClaims that could be read, by the names that its spec gives them.
	claims map[string]*resourcev1.ResourceClaim
}

// finding is one thing that explain has to say. Its code is for programs.
type finding struct {
	Code    string `json:"code"`
	Message string `json:"message"`
	Advice  string `json:"advice,omitempty"`
}

func found(code, remedy, format string, args ...any) []finding {
	return []finding{{Code: code, Message: fmt.Sprintf(format, args...), Advice: remedy}}
}

// diagnose returns at least one finding.
func (f facts) diagnose() []finding {
	switch pod := kube.Describe(f.pod, ""); {
	case pod.Finished:
		return found("ended", "start a new pod", "The pod has ended, and its GPUs have gone back to the node.")
	case pod.Terminating:
		return found("ended", "start a new pod", "The pod is being deleted. It keeps the GPUs that it has until it has ended, and gets no more.")
	}
	asked, refusal := annotation.Parse(f.pod)
	if f.container != "" && asked.Target.Container != f.container {
		asked = annotation.Request{}
	}
	has := f.count(func(a attachment) bool {
		return a.State != gpuattachment.StateWaiting && !annotation.IsLeaving(a.State)
	})
	waits := f.count(func(a attachment) bool { return a.State == gpuattachment.StateWaiting })
	missing := asked.Count.Value - has

	findings := slices.Concat(f.notRunning(asked), f.mistakes(refusal), f.objects(), f.ordinaryGPUs())
	lacks := has == 0 && len(f.ordinaryGPUs()) == 0 || missing > 0 || waits > 0
	var history []finding
	if refusal == "" && waits == 0 {
		history = f.history(asked, missing > 0)
	}
	findings = append(findings, history...)
	if !lacks || slices.ContainsFunc(history, func(f finding) bool { return f.Code == "attached" }) {
		return findings
	}
	findings = slices.Concat(findings, f.fullQuotas(max(missing, 1), waits), f.nodeProblems())
	switch {
	case refusal != "" || waits > 0:
	case missing > 0 && len(history) == 0 && len(f.notRunning(asked)) == 0:
		findings = append(findings, f.unanswered(asked, has)...)
	case missing <= 0 && len(f.onDemand()) > 0:
		findings = append(findings, f.onDemand()...)
	case missing <= 0 && len(f.unknownClaims()) > 0:
		findings = append(findings, f.unknownClaims()...)
	case missing <= 0 && len(history) == 0:
		findings = append(findings, found("not-asked", f.attachAdvice(), "The pod does not ask for a GPU.")...)
	}
	return findings
}

func (f facts) count(match func(attachment) bool) (n int) {
	for _, a := range f.attachments {
		if match(a) {
			n++
		}
	}
	return n
}

func (f facts) containers() []corev1.Container {
	return slices.DeleteFunc(slices.Concat(f.pod.Spec.Containers, f.pod.Spec.InitContainers), func(c corev1.Container) bool {
		return f.container != "" && c.Name != f.container
	})
}

func (f facts) attachAdvice() string {
	if f.container != "" {
		return fmt.Sprintf("run `%s -c %s`", command("attach", f.pod), f.container)
	}
	return fmt.Sprintf("run `%s`", command("attach", f.pod))
}

func (f facts) notRunning(asked annotation.Request) []finding {
	describe := fmt.Sprintf("see `kubectl describe pod -n %s %s`", f.pod.Namespace, f.pod.Name)
	if f.pod.Spec.NodeName == "" {
		why := "the scheduler has not placed it"
		for _, c := range f.pod.Status.Conditions {
			if c.Type == corev1.PodScheduled {
				why = cmp.Or(c.Message, why)
			}
		}
		return found("not-scheduled", describe, "The pod is not on a node yet: %s", why)
	}
	name, why := cmp.Or(asked.Target.Container, chooseContainer(f.pod, f.container)), "it has not started"
	for _, status := range slices.Concat(f.pod.Status.ContainerStatuses, f.pod.Status.InitContainerStatuses) {
		switch state := status.State; {
		case status.Name != name && name != "":
		case state.Running != nil:
			return nil
		case state.Waiting != nil:
			why = strings.TrimSuffix(state.Waiting.Reason+": "+state.Waiting.Message, ": ")
		case state.Terminated != nil:
			why = fmt.Sprintf("it has exited with status %d", state.Terminated.ExitCode)
		}
	}
	return found("not-running", describe, "Only a running container can get a GPU, and %s does not run (%s).", cmp.Or(name, "the pod"), why)
}

func (f facts) mistakes(refusal string) (findings []finding) {
	if hint := annotation.Hint(f.pod); hint != "" && f.pod.Namespace != kube.SlaveNamespace {
		problem, remedy, _ := strings.Cut(hint, "no effect: ")
		findings = found("mistyped", remedy, "On this pod, %sno effect.", problem)
	}
	if refusal != "" {
		findings = append(findings, found("refused", "correct the annotation, or "+f.attachAdvice(), "The pod's annotations are refused: %s", refusal)...)
	}
	return findings
}

// objects has one finding for each state that the pod's GPUs are in.
func (f facts) objects() (findings []finding) {
	for i, a := range f.attachments {
		same := func(other attachment) bool { return other.Container == a.Container && other.State == a.State }
		if slices.ContainsFunc(f.attachments[:i], same) {
			continue
		}
		gpus, why := advice.CountOf(f.count(same), "GPU"), strings.TrimSuffix(": "+a.Message, ": ")
		var code, remedy, text string
		switch a.State {
		case api.StateAttached:
			code, remedy, text = "attached", "if a program sees no GPU, restart it: CUDA looks for GPUs only once in a process", "has "+gpus+"."
		case gpuattachment.StateWaiting:
			code, remedy, text = "waiting", "keep waiting, or look for a node with free GPUs with `kubectl gpu nodes`", "is waiting for "+gpus+why
		case api.StateWaitingForGPU:
			code, remedy, text = "reservation-lost", "wait: the node is reserving it again", "has lost the reservation of "+gpus+why
		case api.StateWaitingForContainer:
			code, remedy, text = "not-running", "wait for the container to restart", "gets "+gpus+" back once it runs again."
		case api.StateRevoking, api.StateReleasing:
			code, remedy, text = "revoking", "stop any process that holds it, and "+f.attachAdvice()+" if you need another", "is losing "+gpus+why
		default:
			code, remedy, text = "attaching", "wait a moment", "is getting "+gpus+why
		}
		findings = append(findings, found(code, remedy, "Container %s %s", a.Container, text)...)
	}
	return findings
}

func (f facts) ordinaryGPUs() (findings []finding) {
	for _, c := range f.containers() {
		for _, resource := range gpusIn(c.Resources.Limits) {
			findings = append(findings, found("in-spec", "", "The spec of container %s requests %s as %s, which Kubernetes allocates when the pod starts.",
				c.Name, advice.CountOf(amount(c.Resources.Limits, resource), "GPU"), resource)...)
		}
		for _, used := range c.Resources.Claims {
			if gpus := len(exclusiveGPUs(f.claims[used.Name], used.Request)); gpus > 0 {
				findings = append(findings, found("in-spec", "", "The spec of container %s uses ResourceClaim %s, which gives it %s.",
					c.Name, f.claims[used.Name].Name, advice.CountOf(gpus, "GPU"))...)
			}
		}
	}
	return findings
}

// unknownClaims names the claims that may be for GPUs. Only an allocation tells, because a DeviceClass can have any name.
func (f facts) unknownClaims() (findings []finding) {
	for _, c := range f.containers() {
		for _, used := range c.Resources.Claims {
			if claim := f.claims[used.Name]; claim == nil || claim.Status.Allocation == nil {
				findings = append(findings, found("claim", fmt.Sprintf("see `kubectl get resourceclaims -n %s`, or %s", f.pod.Namespace, f.attachAdvice()),
					"Container %s uses the claim %s, which may be for GPUs, but is not allocated yet or could not be read.", c.Name, used.Name)...)
			}
		}
	}
	return findings
}

// fullQuotas leaves out a request that waits in the node's queue, because its objects already count.
func (f facts) fullQuotas(needed, waits int) (findings []finding) {
	for _, quota := range f.quotas {
		if _, limits := quota.Spec.Hard[gpuattachment.QuotaKey]; !limits || waits > 0 {
			continue
		}
		hard, used := amount(quota.Spec.Hard, gpuattachment.QuotaKey), amount(quota.Status.Used, gpuattachment.QuotaKey)
		if _, counted := quota.Status.Used[gpuattachment.QuotaKey]; !counted {
			findings = append(findings, found("quota", "wait for up to 5 minutes", "Quota %s refuses every GPU until Kubernetes has counted its usage.", quota.Name)...)
		} else if used+int64(needed) > hard {
			findings = append(findings, found("quota",
				fmt.Sprintf("detach a GPU that `kubectl gpu list -n %s` shows, wait for room with --wait, or ask an administrator to raise the quota", f.pod.Namespace),
				"Quota %s has no room for %s: namespace %s uses %d of %d.", quota.Name, advice.CountOf(needed, "GPU"), f.pod.Namespace, used, hard)...)
		}
	}
	return findings
}

func (f facts) nodeProblems() []finding {
	switch node := f.node; {
	case node == nil:
	case f.hasSlices && len(f.devices) == 0 && !hasSignOfGPUs(node) && len(f.attachments) == 0:
		return found("no-gpu-node", "recreate the pod on a node that `kubectl gpu nodes` shows, with a nodeSelector",
			"Node %s has no GPUs, and a pod can get only those of its own node.", node.Name)
	case !isReady(node):
		return found("node-not-ready", "ask an administrator, or recreate the pod on another node", "Node %s is not ready.", node.Name)
	case node.Spec.Unschedulable:
		return found("cordoned", "wait until it is uncordoned, or recreate the pod on another node", "Node %s is cordoned, so it gives out no GPUs.", node.Name)
	case f.hasSlices && !slices.ContainsFunc(f.devices, func(d device) bool { return !d.tainted }):
		return found("no-healthy-gpu", "ask an administrator to check the driver, and the device plugin or DRA driver", "Node %s has no healthy GPU.", node.Name)
	}
	return nil
}

func (f facts) unanswered(asked annotation.Request, has int) []finding {
	remedy := f.attachAdvice() + ", which asks again and shows the node's answer"
	if !f.hasEvents || !f.hasObjects {
		return found("unknown", remedy, "The pod asks for %s, and what could be read does not say what became of that.", advice.CountOf(asked.Count.Value, "GPU"))
	}
	return found("no-answer", remedy, "The pod asks for %s and has %d, and no Event says why. Either self-service is off on node %s or gpuhotplugd does not run there, "+
		"or the request ended so long ago that its Events have expired.", advice.CountOf(asked.Count.Value, "GPU"), has, f.pod.Spec.NodeName)
}

func (f facts) onDemand() []finding {
	for _, c := range f.containers() {
		if amount(c.Resources.Limits, podapi.Resource) > 0 {
			return found("on-demand", "run a CUDA program in it, or `gpu attach` to keep a GPU; `gpu status` there says more",
				"Container %s has on-demand GPUs: it gets one at its first CUDA call, and returns it once it is unused.", c.Name)
		}
	}
	return nil
}
