package doctor

import (
	"encoding/json"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"slices"
	"testing"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// These tests cover the cases that are impossible or slow to set up on the test node.

func newClient(t *testing.T, server http.HandlerFunc) (_ *kube.Client, kubeconfig string) {
	kubeconfig = filepath.Join(t.TempDir(), "kubeconfig")
	testenv.WriteKubeconfig(t, kubeconfig, testenv.APIServer(t, server), "gpu-7", testenv.Token("gpuhotplug-system:gpu-7"))
	client, found := credential(kubeconfig)
	want(t, found, api.CheckOK, "does not expire")
	return client, kubeconfig
}

func TestAClusterWithoutAdmissionPoliciesGetsAWarning(t *testing.T) {
	client, _ := newClient(t, func(w http.ResponseWriter, _ *http.Request) {
		testenv.Reply(w, metav1.APIResourceList{APIResources: []metav1.APIResource{{Name: "validatingwebhookconfigurations"}}})
	})
	want(t, admissionPolicy(t.Context(), client), api.CheckWarn, "has no ValidatingAdmissionPolicy", "1.30")
}

func TestEveryMissingOrUnreadablePolicyIsNamed(t *testing.T) {
	client, _ := newClient(t, func(w http.ResponseWriter, r *http.Request) {
		switch path.Base(r.URL.Path) {
		case kube.DeschedulerPolicy:
			testenv.Refuse(w, http.StatusForbidden, "forbidden", "")
		case kube.SlavePolicy:
			testenv.Refuse(w, http.StatusNotFound, "not found", "")
		default:
			testenv.Reply(w, metav1.APIResourceList{APIResources: []metav1.APIResource{{Name: "validatingadmissionpolicies"}}})
		}
	})
	want(t, admissionPolicy(t.Context(), client), api.CheckWarn,
		"lacks ValidatingAdmissionPolicy "+kube.SlavePolicy, "may not read ValidatingAdmissionPolicy "+kube.DeschedulerPolicy)
}

func TestMissingDRAPermissionsAloneAreOnlyAWarning(t *testing.T) {
	without := func(groups ...string) findings {
		client, _ := newClient(t, func(w http.ResponseWriter, r *http.Request) {
			var review authorizationv1.SelfSubjectAccessReview
			review.Status.Allowed = json.NewDecoder(r.Body).Decode(&review) == nil && !slices.Contains(groups, review.Spec.ResourceAttributes.Group)
			testenv.Reply(w, review)
		})
		return permissions(t.Context(), client)
	}
	want(t, without(), api.CheckOK, "has all")
	want(t, without(kube.DRAGroup), api.CheckWarn, "on a node with DRA", "create resourceclaims.resource.k8s.io -n gpuhotplug", "gpuhotplugctl setup")
	want(t, without(kube.DRAGroup, ""), api.CheckFail, "get nodes")
}

func TestSelfServiceWithoutItsPermissionsNamesTheFlag(t *testing.T) {
	client, _ := newClient(t, func(w http.ResponseWriter, r *http.Request) {
		var review authorizationv1.SelfSubjectAccessReview
		review.Status.Allowed = json.NewDecoder(r.Body).Decode(&review) == nil && review.Spec.ResourceAttributes.Resource != "pods"
		testenv.Reply(w, review)
	})
	want(t, selfService(t.Context(), client), api.CheckFail, "list pods, watch pods", "gpuhotplugctl setup --self-service")
}

func TestACredentialGetsAWarningAMonthBeforeItExpires(t *testing.T) {
	end := time.Date(2030, 2, 1, 0, 0, 0, 0, time.UTC)
	want(t, expiry("file", end, end.AddDate(0, 0, -31)), api.CheckOK, "until 2030-02-01")
	want(t, expiry("file", end, end.AddDate(0, 0, -29)), api.CheckWarn, "expires at 2030-02-01")
	want(t, expiry("file", end, end), api.CheckFail, "expired at 2030-02-01", "gpuhotplugctl setup")
}

func TestAWorldReadableCredentialGetsAWarning(t *testing.T) {
	_, kubeconfig := newClient(t, nil)
	testenv.Must(t, os.Chmod(kubeconfig, 0o644))
	_, found := credential(kubeconfig)
	want(t, found[1:], api.CheckWarn, "chmod 600")
}

func TestAnUnreadableLedgerIsReported(t *testing.T) {
	var c checker
	c.parts.Config.StateDir = t.TempDir()
	want(t, c.ledger(t.Context()), api.CheckOK, "no ledger")
	for text, status := range map[string]api.CheckStatus{"{": api.CheckWarn, `{"version": 1000}`: api.CheckFail} {
		testenv.Must(t, os.WriteFile(filepath.Join(c.parts.Config.StateDir, ledger.FileName), []byte(text), 0o600))
		want(t, c.ledger(t.Context()), status, ledger.FileName)
	}
}
