package kubectlgpu

import (
	"testing"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
)

func TestRenewAsksForNoMoreThanThePodHas(t *testing.T) {
	w := newWorld(t, "gpus=2", "request-id=first", "ttl=1m", "idle=5m")
	w.has, w.pending = []api.Attachment{gpuFrom(api.SourceAnnotation)}, true
	w.want(0, "renew notebook --ttl 2H", "waiting request for more GPUs was withdrawn")
	w.wantAnnotations("container=main gpus=1 idle=5m request-id=NEW ttl=2h0m0s")
}

func TestARefusedRenewalPutsTheOldTermsBack(t *testing.T) {
	w := newWorld(t, "gpus=1", "request-id=first", "ttl=1m")
	w.has = []api.Attachment{gpuFrom(api.SourceAnnotation)}
	w.failWith(annotation.ReasonRefused, api.ErrDenied, "at most 24h")
	w.want(7, "renew notebook --ttl 1w", "at most 24h")
	w.wantAnnotations("gpus=1 request-id=first ttl=1m")
}

func TestRenewNeedsALeaseOfThePodsOwn(t *testing.T) {
	w := newWorld(t, "gpus=1")
	w.has = []api.Attachment{gpuFrom(api.SourceAnnotation)}
	w.has[0].State = api.StateRevoking
	w.want(3, "renew notebook --ttl 1h", "has ended", "kubectl gpu attach")
	w.has = []api.Attachment{gpuFrom(api.SourceSocket)}
	w.want(7, "renew notebook --ttl 1h", "from an operator")
	w.wantSubmitted()
}

func TestAFailedRenewalLeavesNoRequestBehind(t *testing.T) {
	w := newWorld(t, "gpus=1", "request-id=first", "ttl=1m")
	w.has = []api.Attachment{gpuFrom(api.SourceAnnotation)}
	w.failWith(annotation.ReasonFailed, api.ErrUnavailable, "the runtime is down")
	w.want(8, "renew notebook --ttl 1h", "the runtime is down")
	w.wantAnnotations("container=main gpus=1 request-id=first ttl=1m")
}

func TestRenewSaysWhenItChangesAnIdleLimit(t *testing.T) {
	w := newWorld(t, "gpus=1", "idle=5m")
	w.has = []api.Attachment{gpuFrom(api.SourceAnnotation)}
	w.serve = func(asked annotation.Request) {
		w.has[0].Idle = api.Duration(asked.Idle.Value)
		w.scale(asked)
	}
	w.want(0, "renew notebook --ttl 1h", "now have the idle limit")
}
