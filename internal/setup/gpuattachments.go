package setup

import (
	"context"
	_ "embed"
	"errors"
	"fmt"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

//go:embed crd.yaml
var crdText []byte

func crd() object {
	var definition unstructured.Unstructured
	if err := yaml.Unmarshal(crdText, &definition.Object); err != nil {
		panic(err) // the file is part of the program
	}
	return &definition
}

// readerRole lets everyone who may see a namespace's pods see its GPUAttachments. No built-in role but cluster-admin can write them.
func readerRole() object {
	objects := kube.Permission{Group: gpuattachment.Group, Resource: gpuattachment.Resource}
	role := clusterRole("gpuhotplug:view", objects.WithVerbs("get", "list", "watch"))
	role.SetLabels(map[string]string{"rbac.authorization.k8s.io/aggregate-to-view": "true"}) // edit and admin include view
	return role
}

// attachmentPolicy lets each node write only its own GPUAttachments.
func attachmentPolicy() []object {
	return policy(kube.AttachmentPolicy, admissionv1.ValidatingAdmissionPolicySpec{
		MatchConstraints: matchEverywhere(gpuattachment.Group, gpuattachment.Resource, admissionv1.Create, admissionv1.Update, admissionv1.Delete),
		MatchConditions:  byADaemon(),
		Variables: []admissionv1.Variable{
			accountVariable(),
			{Name: "node", Expression: "(request.operation == 'CREATE' ? object : oldObject).spec.nodeName"},
			{Name: "label", Expression: fmt.Sprintf("object == null ? '' : object.metadata.?labels[?'%s'].orValue('')", kube.NodeKey)},
		},
		Validations: []admissionv1.Validation{
			ownerRule("a node may touch only its own GPUAttachments"),
			rule("object == null || object.spec.nodeName == variables.node && ("+labelNamesNode+")", "a GPUAttachment names its node, and is labelled with it"),
		},
	})
}

// removeAttachments deletes a node's GPUAttachments. Its daemon does so too, but may lose its credential first.
func removeAttachments(ctx context.Context, client *kube.Client, node string) error {
	var list gpuattachment.List
	query := kube.SelectByNodeLabel(node)
	// A credential that is refused has been revoked, or is from a release without these objects.
	if err := client.Get(ctx, gpuattachment.Path("")+"?"+query.Encode(), &list); err != nil && !kube.IsNotServed(err) && !errors.Is(err, api.ErrDenied) {
		return adminError("list GPUAttachments", err)
	}
	for _, o := range list.Items {
		if o.Spec.NodeName != node {
			continue
		}
		if _, err := remove(ctx, client, &o); err != nil {
			return err
		}
	}
	return nil
}
