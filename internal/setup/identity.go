package setup

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

const (
	// accountStart keeps a node called "default" from getting the namespace's default account.
	accountStart     = "node-"
	longestWholeName = validation.DNS1123SubdomainMaxLength - len(accountStart)
	keptOfAccount    = 200
)

func accountName(node string) string {
	name := accountStart + node
	if len(node) <= longestWholeName {
		return name
	}
	sum := sha256.Sum256([]byte(node))
	return fmt.Sprintf("%s-%x", strings.TrimRight(name[:keptOfAccount], "."), sum[:16])
}

func nodeAccount(node string) object { return serviceAccount(kube.SystemNamespace, accountName(node)) }

// tokenSecret asks for a token that does not expire, unlike one from TokenRequest. Kubernetes tidies away
// unused tokens only where the account lists them, and this one is not listed.
func tokenSecret(node string) object {
	account := accountName(node)
	return named(corev1.SchemeGroupVersion, "Secret", kube.SystemNamespace, account, &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{corev1.ServiceAccountNameKey: account}},
		Type:       corev1.SecretTypeServiceAccountToken,
	})
}

// ensureIdentity returns the Secret with the node's token. It keeps one that is in use, and never brings back one that was revoked.
func ensureIdentity(ctx context.Context, admin *kube.Client, node string) (*corev1.Secret, error) {
	wanted := tokenSecret(node)
	var secret corev1.Secret
	err := admin.Get(ctx, pathOf(wanted), &secret)
	if errors.Is(err, api.ErrNotFound) {
		// A token is made of the account's UID and the Secret's name alone, so the same account would get the same token again.
		_, err = remove(ctx, admin, nodeAccount(node))
	} else {
		err = adminError("get "+title(wanted), err)
	}
	if err != nil {
		return nil, err
	}
	var account corev1.ServiceAccount
	if err := apply(ctx, admin, nodeAccount(node), &account); err != nil {
		return nil, err
	}
	// The controller deletes a deleted account's tokens in its own time, and takes one without a UID for such a token.
	wanted.GetAnnotations()[corev1.ServiceAccountUIDKey] = string(account.UID)
	if owner := secret.Annotations[corev1.ServiceAccountUIDKey]; owner == "" || owner != string(account.UID) {
		if _, err := remove(ctx, admin, wanted); err != nil {
			return nil, err
		}
		if err := apply(ctx, admin, wanted, nil); err != nil {
			return nil, err
		}
	}
	return awaitToken(ctx, admin, wanted)
}

// awaitToken returns a Secret once the controller manager has filled it in.
func awaitToken(ctx context.Context, admin *kube.Client, wanted object) (*corev1.Secret, error) {
	var secret corev1.Secret
	err := settle(ctx, func() error {
		if err := admin.Get(ctx, pathOf(wanted), &secret); err != nil {
			return adminError("get "+title(wanted), err)
		}
		if len(secret.Data[corev1.ServiceAccountTokenKey]) == 0 {
			return api.Errorf(api.ErrUnavailable, "%s was given no token: check that kube-controller-manager runs, then run setup again", title(wanted))
		}
		return nil
	})
	return &secret, err
}
