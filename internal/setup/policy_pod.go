package setup

import (
	"fmt"
	"strings"

	admissionv1 "k8s.io/api/admissionregistration/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// slavePodVariables separate what the daemon sent from what mutating webhooks added. A policy sees a pod after the webhooks,
// whose sidecars and volumes are the admin's choice and must be allowed. The API server fills in managedFields before it
// calls the webhooks, so managedFields lists what the daemon sent. If it is missing, every field counts as sent.
func slavePodVariables() []admissionv1.Variable {
	return []admissionv1.Variable{
		{Name: "sentSpec", Expression: "object.metadata.?managedFields.orValue([]).map(m, dyn(m).?fieldsV1[?'f:spec'].orValue({}))"},
		{Name: "sentContainers", Expression: "variables.sentSpec.map(s, s[?'f:containers'].orValue({}))"},
		{Name: "sentContainer", Expression: fmt.Sprintf("variables.sentContainers.map(s, s[?'%s'].orValue({}))", containerEntry)},
		{Name: "tracked", Expression: "size(variables.sentSpec) > 0"},
		{Name: "container", Expression: fmt.Sprintf("object.spec.containers.filter(c, c.name == '%s')[0]", kube.SlaveContainer)},
	}
}

const containerEntry = `k:{"name":"` + kube.SlaveContainer + `"}`

// slavePodRules restrict what a new slave pod may contain. They list what is forbidden rather than what is allowed, so that
// a later release can add a label or a field. Any image is allowed, because each node uses its own sandbox image.
func slavePodRules() []admissionv1.Validation {
	rules := []admissionv1.Validation{
		rule(labelNamesNode, "a slave pod is labelled with its node"),
		rule("object.metadata.?ownerReferences.orValue([]).map(o, [o.kind, o.name]) == [['Node', variables.node]]",
			"a slave pod is owned by its node"),
		rule("object.spec.?nodeName.orValue('') == '' && "+
			"object.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.hasValue() && "+
			"object.spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms.all(t, "+
			"t.?matchFields.orValue([]).exists(f, f.key == 'metadata.name' && f.operator == 'In' && f.values == [variables.node]))",
			"a slave pod goes through the scheduler to its own node"),
		// It may have its target's class. It can then preempt, but only on its own node.
		rule(fmt.Sprintf("!object.spec.?priorityClassName.orValue('').startsWith('%s')", kube.SystemClassPrefix),
			"a slave pod has none of the system's PriorityClasses"),
		rule("object.spec.?serviceAccountName.orValue('default') == 'default' && !object.spec.?automountServiceAccountToken.orValue(true)",
			"a slave pod gets no service account token"),
		rule(fmt.Sprintf("object.spec.containers.exists(c, c.name == '%s') && (size(object.spec.containers) == 1 || "+
			"variables.tracked && variables.sentContainers.all(s, s.all(key, key == '%s')))", kube.SlaveContainer, containerEntry),
			"a slave pod has one container, "+kube.SlaveContainer),
		rule("!variables.container.?securityContext.?allowPrivilegeEscalation.orValue(true)", "a slave pod cannot gain privileges"),
		rule("variables.container.?env.orValue([]).all(e, !e.?valueFrom.?secretKeyRef.hasValue()) || "+notSent("sentContainer", "env"),
			"a slave pod reads no Secret"),
		ownClaimRule(),
		preStopRule(),
	}
	for _, field := range []string{
		"initContainers", "volumes", "imagePullSecrets", "hostNetwork", "hostPID", "hostIPC",
		"affinity.podAntiAffinity", // It constrains other pods too, and could keep them all out of a zone.
	} {
		rules = append(rules, forbidField("object.spec", "sentSpec", field))
	}
	for _, field := range []string{
		"command", "args", "envFrom", "ports", "livenessProbe", "readinessProbe", "startupProbe",
		"lifecycle.postStart", "lifecycle.preStop.httpGet",
		"securityContext.privileged", "securityContext.capabilities.add",
	} {
		rules = append(rules, forbidField("variables.container", "sentContainer", field))
	}
	return rules
}

// preStopRule allows one command as a preStop hook. That command runs the program which the container runs anyway.
func preStopRule() admissionv1.Validation {
	forbid := forbidField("variables.container", "sentContainer", "lifecycle.preStop.exec")
	return rule(fmt.Sprintf("variables.container.?lifecycle.?preStop.?exec.?command.orValue([]) == ['%s'] || %s", kube.PreStopCommand, forbid.Expression),
		forbid.Message+" other than "+kube.PreStopCommand)
}

// forbidField forbids a field of value, unless a webhook has added the field.
func forbidField(value, sent, field string) admissionv1.Validation {
	return rule(fmt.Sprintf("!%s.?%s.hasValue() || %s", value, strings.ReplaceAll(field, ".", ".?"), notSent(sent, field)), "a slave pod has no "+field)
}

func notSent(sent, field string) string {
	return fmt.Sprintf("variables.tracked && !variables.%s.exists(s, s[?'f:%s'].hasValue())", sent, strings.ReplaceAll(field, ".", "'][?'f:"))
}
