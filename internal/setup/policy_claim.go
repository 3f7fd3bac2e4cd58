package setup

import (
	"fmt"

	admissionv1 "k8s.io/api/admissionregistration/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// claimPolicy lets each node create ResourceClaims only for its own slave pods. The roles allow no update or delete.
// A cluster without DRA accepts the policy, which then matches nothing.
func claimPolicy() []object {
	return policy(kube.ClaimPolicy, admissionv1.ValidatingAdmissionPolicySpec{
		MatchConstraints: matchEverywhere(kube.DRAGroup, "resourceclaims", admissionv1.Create),
		MatchConditions:  byADaemon(),
		Variables: append(ownerVariables(),
			admissionv1.Variable{Name: "owners", Expression: "object.metadata.?ownerReferences.orValue([])"},
			// An empty list of requests arrives as null.
			admissionv1.Variable{Name: "requests", Expression: "object.spec.devices.requests == null ? [] : object.spec.devices.requests"}),
		Validations: []admissionv1.Validation{
			rule(fmt.Sprintf("request.namespace == '%s'", kube.SlaveNamespace), "a node may create ResourceClaims only in namespace "+kube.SlaveNamespace),
			ownerRule("a node may create only its own ResourceClaims"),
			rule(labelNamesNode, "a slave pod's claim is labelled with its node"),
			rule("variables.owners.map(o, [o.apiVersion, o.kind]) == [['v1', 'Pod']]", "a slave pod's claim is owned by that pod alone"),
			rule("variables.owners.all(o, "+isClaimName("object.metadata.name", "o.name")+")", "a slave pod's claim is named after that pod and its node"),
			// The garbage collector must be able to remove the claim with its pod.
			rule("size(object.metadata.?finalizers.orValue([])) == 0", "a slave pod's claim has no finalizers"),
			rule("size(variables.requests) == 1 && variables.requests[0].?exactly.?allocationMode.orValue('') == 'ExactCount'",
				"a slave pod's claim has one request, for an exact count"),
			rule(fmt.Sprintf("variables.requests.all(r, r.?exactly.?selectors.orValue([]).exists(s, s.?cel.?expression.orValue('') == %q))", kube.DriverSelector),
				"a slave pod's claim selects only the devices of "+kube.DRADriver),
			rule("variables.requests.all(r, !r.?exactly.?adminAccess.orValue(false))", "a slave pod's claim has no adminAccess"),
			rule("variables.requests.all(r, size(r.?exactly.?tolerations.orValue([])) == 0)", "a slave pod's claim has no tolerations"),
			rule("size(object.spec.?devices.?config.orValue([])) == 0", "a slave pod's claim has no config"),
		},
	})
}

// ownClaimRule keeps a slave pod from using another node's claim, or a template, whose claims [claimPolicy] would not see.
// It allows the claims that a webhook has added. dyn keeps the type check quiet on Kubernetes 1.30, where an entry has other fields.
func ownClaimRule() admissionv1.Validation {
	// The API server refuses an entry that names both a claim and a template.
	own := fmt.Sprintf("c.name == '%s' && %s", kube.SlaveClaim, isClaimName("dyn(c).?resourceClaimName.orValue('')", "object.metadata.name"))
	const added = `variables.tracked && !variables.sentSpec.exists(s, s[?'f:resourceClaims'][?('k:{"name":"' + c.name + '"}')].hasValue())`
	return rule(fmt.Sprintf("object.spec.?resourceClaims.orValue([]).all(c, %s || %s)", own, added), "a slave pod uses only its own ResourceClaim, and no template")
}

// isClaimName mirrors [kube.ClaimName]. If a pod's name could have a dot, pod a.b on node c would get the claim of pod a on node b.c.
func isClaimName(claim, pod string) string {
	return fmt.Sprintf("!%[2]s.contains('.') && %[1]s == %[2]s + '.' + variables.label.replace('.-', '--')", claim, pod)
}
