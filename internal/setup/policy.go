package setup

import (
	"fmt"
	"slices"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// policies returns the ValidatingAdmissionPolicies, each followed by its binding.
// The slave pod policy is last, so that its enforcement implies that the others are enforced too.
func policies() []object {
	return slices.Concat(
		attachmentPolicy(),
		claimPolicy(),
		deschedulerPolicy(),
		policy(kube.PriorityPolicy, admissionv1.ValidatingAdmissionPolicySpec{
			MatchConstraints: matchPods(metav1.LabelSelectorOpNotIn, admissionv1.Create),
			Validations: []admissionv1.Validation{rule(
				fmt.Sprintf("object.spec.?priorityClassName.orValue('') != '%s'", kube.PriorityClass),
				"PriorityClass "+kube.PriorityClass+" is for the pods that reserve hot-plugged GPUs: use another")},
		}),
		policy(kube.SlavePolicy, admissionv1.ValidatingAdmissionPolicySpec{
			MatchConstraints: matchPods(metav1.LabelSelectorOpIn, admissionv1.Create, admissionv1.Update, admissionv1.Delete),
			MatchConditions:  byADaemon(),
			Variables:        slices.Concat(ownerVariables(), slavePodVariables()),
			Validations: slices.Concat([]admissionv1.Validation{ownerRule("a node may touch only its own slave pods")},
				onlyFor(admissionv1.Create, slavePodRules()...), onlyFor(admissionv1.Update, updateRules()...)),
		}),
	)
}

// deschedulerPolicy rejects only the descheduler's evictions, so that a drain still works. By default the descheduler
// ignores a pod's request not to be evicted, and a PodDisruptionBudget would block drains too.
// The descheduler's manifests and Helm chart all put "descheduler" into the name of its ServiceAccount.
func deschedulerPolicy() []object {
	evictions := matchPods(metav1.LabelSelectorOpIn, admissionv1.Create)
	evictions.ResourceRules[0].Resources = []string{"pods/eviction"}
	return policy(kube.DeschedulerPolicy, admissionv1.ValidatingAdmissionPolicySpec{
		MatchConstraints: evictions,
		Validations: []admissionv1.Validation{rule("!request.userInfo.username.contains('descheduler')",
			"a slave pod cannot move to another node, and evicting it takes a GPU from a running pod")},
	})
}

// byADaemon keeps a policy from applying to the scheduler, the kubelet, controllers, evictions and admins.
func byADaemon() []admissionv1.MatchCondition {
	return []admissionv1.MatchCondition{{Name: "by-a-daemon", Expression: fmt.Sprintf("request.userInfo.username.startsWith('%s')", kube.AccountPrefix)}}
}

func accountVariable() admissionv1.Variable {
	return admissionv1.Variable{Name: "account", Expression: fmt.Sprintf("request.userInfo.username.substring(%d)", len(kube.AccountPrefix))}
}

// labelNamesNode mirrors [kube.LabelValue]: a node name of over 63 characters is cut to 46, followed by a hash.
const labelNamesNode = "size(variables.node) <= 63 ? variables.label == variables.node : variables.label.startsWith(variables.node.substring(0, 46))"

func ownerVariables() []admissionv1.Variable {
	return []admissionv1.Variable{
		accountVariable(),
		{Name: "subject", Expression: "request.operation == 'CREATE' ? object : oldObject"},
		{Name: "label", Expression: fmt.Sprintf("variables.subject.metadata.?labels[?'%s'].orValue('')", kube.NodeKey)},
		{Name: "node", Expression: fmt.Sprintf("variables.subject.metadata.?annotations[?'%s'].orValue(variables.label)", kube.NodeKey)},
	}
}

// ownerRule compares the object's node with the node that the request comes from.
func ownerRule(message string) admissionv1.Validation {
	// The chart's pods share an account, but the API server adds the node of a token that is bound to a pod.
	// Any other token of that account has no node, and is refused.
	const byToken = "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [variables.node]"
	// This mirrors [accountName]. CEL has no hash function, so only the prefix of a shortened name is compared.
	byName := fmt.Sprintf("size(variables.node) <= %[2]d ? variables.account == '%[1]s' + variables.node : "+
		"variables.account.startsWith(('%[1]s' + variables.node).substring(0, %[3]d))", accountPrefix, maxFullNodeName, shortenedLength-1)
	return rule(fmt.Sprintf("variables.account == '%s' ? (%s) : (%s)", kube.ChartAccount, byToken, byName), message)
}

func updateRules() []admissionv1.Validation {
	return []admissionv1.Validation{
		rule("object.spec == oldObject.spec", "a slave pod's spec cannot be changed"),
		rule(fmt.Sprintf("object.metadata.?labels[?'%[1]s'].orValue('') == variables.label && "+
			"object.metadata.?annotations[?'%[1]s'].orValue(variables.label) == variables.node && "+
			"object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([])", kube.NodeKey),
			"a slave pod's node and owner cannot be changed"),
	}
}

func policy(name string, spec admissionv1.ValidatingAdmissionPolicySpec) []object {
	spec.FailurePolicy = new(admissionv1.Fail)
	version := admissionv1.SchemeGroupVersion
	return []object{
		named(version, "ValidatingAdmissionPolicy", "", name, &admissionv1.ValidatingAdmissionPolicy{Spec: spec}),
		named(version, "ValidatingAdmissionPolicyBinding", "", name, &admissionv1.ValidatingAdmissionPolicyBinding{
			Spec: admissionv1.ValidatingAdmissionPolicyBindingSpec{PolicyName: name, ValidationActions: []admissionv1.ValidationAction{admissionv1.Deny}},
		}),
	}
}

// matchPods matches the pods inside or outside the slave pods' namespace, depending on the operator.
// It spells out the server's defaults, so that a second apply changes nothing.
func matchPods(operator metav1.LabelSelectorOperator, operations ...admissionv1.OperationType) *admissionv1.MatchResources {
	return &admissionv1.MatchResources{
		MatchPolicy:    new(admissionv1.Equivalent),
		ObjectSelector: &metav1.LabelSelector{},
		NamespaceSelector: &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{
			{Key: corev1.LabelMetadataName, Operator: operator, Values: []string{kube.SlaveNamespace}},
		}},
		ResourceRules: []admissionv1.NamedRuleWithOperations{{RuleWithOperations: admissionv1.RuleWithOperations{
			Operations: operations,
			Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods"}, Scope: new(admissionv1.AllScopes)},
		}}},
	}
}

// matchEverywhere matches a resource in all namespaces. It matches all versions, because RBAC grants them all.
func matchEverywhere(group, resource string, operations ...admissionv1.OperationType) *admissionv1.MatchResources {
	match := matchPods(metav1.LabelSelectorOpIn, operations...)
	match.NamespaceSelector = &metav1.LabelSelector{}
	matched := &match.ResourceRules[0].Rule
	matched.APIGroups, matched.APIVersions, matched.Resources = []string{group}, []string{"*"}, []string{resource}
	return match
}

func rule(expression, message string) admissionv1.Validation {
	return admissionv1.Validation{Expression: expression, Message: message, Reason: new(metav1.StatusReasonForbidden)}
}

func onlyFor(operation admissionv1.OperationType, rules ...admissionv1.Validation) []admissionv1.Validation {
	for i := range rules {
		rules[i].Expression = fmt.Sprintf("request.operation != '%s' || (%s)", operation, rules[i].Expression)
	}
	return rules
}
