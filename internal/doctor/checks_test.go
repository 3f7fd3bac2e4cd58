package doctor

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// These are the cases that the test node cannot stage, or only slowly.

func examAgainst(t *testing.T, server http.HandlerFunc) *exam {
	e := &exam{}
	e.Config.Kubeconfig = filepath.Join(t.TempDir(), "kubeconfig")
	testenv.WriteKubeconfig(t, e.Config.Kubeconfig, testenv.APIServer(t, server), "gpu-7", testenv.Token("gpuhotplug-system:gpu-7"))
	want(t, e.credential(t.Context()), api.CheckOK, "does not expire")
	return e
}

func TestAClusterWithoutAdmissionPoliciesIsWarnedOf(t *testing.T) {
	e := examAgainst(t, func(w http.ResponseWriter, _ *http.Request) {
		testenv.Reply(w, metav1.APIResourceList{APIResources: []metav1.APIResource{{Name: "validatingwebhookconfigurations"}}})
	})
	want(t, e.admissionPolicy(t.Context()), api.CheckWarn, "has no ValidatingAdmissionPolicy", "1.30")
}

func TestSelfServiceWithoutItsPermissionsNamesTheFlag(t *testing.T) {
	e := examAgainst(t, func(w http.ResponseWriter, r *http.Request) {
		var review authorizationv1.SelfSubjectAccessReview
		review.Status.Allowed = json.NewDecoder(r.Body).Decode(&review) == nil && review.Spec.ResourceAttributes.Resource != "pods"
		testenv.Reply(w, review)
	})
	want(t, e.selfService(t.Context()), api.CheckFail, "list pods, watch pods", "gpuhotplugctl setup --self-service")
}

func TestACredentialIsWarnedOfAMonthBeforeItsEnd(t *testing.T) {
	end := time.Date(2030, 2, 1, 0, 0, 0, 0, time.UTC)
	want(t, expiry("file", end, end.AddDate(0, 0, -31)), api.CheckOK, "until 2030-02-01")
	want(t, expiry("file", end, end.AddDate(0, 0, -29)), api.CheckWarn, "expires at 2030-02-01")
	want(t, expiry("file", end, end), api.CheckFail, "expired at 2030-02-01", "gpuhotplugctl setup")
}

func TestACredentialThatAllCanReadIsWarnedOf(t *testing.T) {
	e := examAgainst(t, nil)
	testenv.Must(t, os.Chmod(e.Config.Kubeconfig, 0o644))
	want(t, e.credential(t.Context())[1:], api.CheckWarn, "chmod 600")
}

func TestALedgerThatCannotBeReadIsNamed(t *testing.T) {
	e := &exam{}
	e.Config.StateDir = t.TempDir()
	want(t, e.ledger(t.Context()), api.CheckOK, "none")
	for text, status := range map[string]api.CheckStatus{"{": api.CheckWarn, `{"version": 1000}`: api.CheckFail} {
		testenv.Must(t, os.WriteFile(filepath.Join(e.Config.StateDir, ledger.FileName), []byte(text), 0o600))
		want(t, e.ledger(t.Context()), status, ledger.FileName)
	}
}
