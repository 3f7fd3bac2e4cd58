package reserve

import (
	"net/http"
	"testing"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// The end-to-end tests cover the real API server's messages about quotas, webhooks and the objects of setup.
func TestARefusedCreateGetsFittingAdvice(t *testing.T) {
	for _, test := range []struct {
		code            int
		message, advice string
		kind            api.Kind
	}{
		{422, "ValidatingAdmissionPolicy 'theirs' with binding 'b' denied request", "exempt the namespace", api.ErrDenied},
		{422, "ValidatingAdmissionPolicy '" + kube.SlavePolicy + "' with binding 'b' denied request", "if a permission or object is missing", api.ErrDenied},
		{403, "minimum cpu usage per Container is 1, but request is 50m", "change or delete the LimitRange", api.ErrDenied},
		{403, refusedBySCC, "run `oc adm policy add-scc-to-user restricted-v2", api.ErrDenied},
		{500, `failed calling webhook "w": context deadline exceeded`, "repair the webhook that hangs", api.ErrUnavailable},
		{500, "etcdserver: mvcc: database space exceeded", "check the control plane", api.ErrUnavailable},
	} {
		c := newCluster(t)
		c.intercept = func(w http.ResponseWriter, r *http.Request) bool {
			if r.Method == http.MethodPost {
				testenv.Refuse(w, test.code, test.message, "")
			}
			return r.Method == http.MethodPost || r.URL.Path == "/readyz"
		}
		testenv.WantError(t, c.start().DryRun(t.Context(), spec, 1), test.kind, test.message+": "+test.advice)
	}
}

func TestACreateThatTheAPIServerTimesOutPointsToWebhooks(t *testing.T) {
	c := newCluster(t)
	c.intercept = func(w http.ResponseWriter, r *http.Request) bool {
		if r.Method == http.MethodPost {
			testenv.Refuse(w, http.StatusGatewayTimeout, "request did not complete within the allotted timeout", "")
		}
		return r.Method == http.MethodPost
	}
	testenv.WantError(t, c.start().DryRun(t.Context(), spec, 1), api.ErrUnavailable, "webhook that hangs")
}
