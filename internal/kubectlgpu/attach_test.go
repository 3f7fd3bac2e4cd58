package kubectlgpu

import (
	"context"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
)

func TestAttachTakesInputAsPeopleTypeIt(t *testing.T) {
	w := newWorld(t)
	w.want(0, "attach pod/notebook --count 010 --ttl 1d --idle 2H --wait 30min", "GPU-a", "must be restarted")
	w.wantSubmitted("container=main gpus=10 idle=2h0m0s request-id=NEW ttl=24h0m0s wait=30m0s")
	w.wantAnnotations("container=main gpus=10 idle=2h0m0s request-id=NEW ttl=24h0m0s")
}

func TestBadUsageChangesNothing(t *testing.T) {
	w := newWorld(t)
	for line, want := range map[string]string{
		"attach":                          "name the pod",
		"attach a b":                      "unexpected argument",
		"attach ../notebook":              "is not a pod",
		"attach deploy/web":               "name one of its pods",
		"attach web/notebook -n ml":       "different namespaces",
		"attach notebook -n ../ml":        "not the name of a namespace",
		"attach notebook --count 0":       "1 GPU or more",
		"attach notebook --ttl 2":         "write a duration",
		"attach notebook --ttl 1ms":       "from a second to a year",
		"attach notebook --wait=-1s":      "from a second to a year",
		"attach notebook --container=":    "is empty",
		"attach notebook --idle-policy x": "unheld or compute",
		"attach notebook -o xml":          "use table, wide, json or yaml",
		"attach notebook --nope -o json":  `"kind": "invalid"`,
		"renew notebook":                  "--ttl",
		"list notebook -A":                "takes no POD",
		"nodes -l a=(":                    "not a label selector",
		"atach":                           "try attach",
	} {
		w.want(2, line, want)
	}
	w.wantAnnotations("")
}

func TestAttachNeedsARunningPodAndOneContainer(t *testing.T) {
	newWorld(t).want(3, "attach other", "namespace ml has no pod other")
	newWorld(t).want(3, "attach notebook -c side", "choose one of main")
	for want, c := range map[string]struct {
		exit int
		edit func(*corev1.Pod)
	}{
		"not on a node": {3, func(p *corev1.Pod) { p.Spec.NodeName = "" }},
		"has ended":     {3, func(p *corev1.Pod) { p.Status.Phase = corev1.PodFailed }},
		"static pod":    {6, func(p *corev1.Pod) { p.Annotations[corev1.MirrorPodAnnotationKey] = "x" }},
		"with -c":       {2, func(p *corev1.Pod) { p.Spec.Containers = append(p.Spec.Containers, corev1.Container{Name: "side"}) }},
	} {
		w := newWorld(t)
		c.edit(w.pod)
		w.want(c.exit, "attach notebook", want)
	}
}

func TestAttachAddsToWhatTheContainerHasAndRenewsNothing(t *testing.T) {
	w := newWorld(t, "gpus=1", "request-id=first", "ttl=1m", "idle=1m")
	w.has = []api.Attachment{gpuFrom(api.SourceSocket), gpuFrom(api.SourceAnnotation)}
	w.want(0, "attach notebook")
	w.wantAnnotations("container=main gpus=3 request-id=first")
}

func TestAttachAsksAgainForGPUsThatWereTakenBack(t *testing.T) {
	w := newWorld(t, "gpus=1", "request-id=first")
	w.want(0, "attach notebook")
	w.wantSubmitted("container=main gpus=1 request-id=NEW wait=0s")

	w = newWorld(t, "gpus=2", "request-id=first")
	w.has = []api.Attachment{gpuFrom(api.SourceAnnotation)}
	w.want(0, "attach notebook")
	w.wantSubmitted("container=main gpus=1 request-id=first wait=0s", "container=main gpus=2 request-id=first wait=0s")
}

func TestAFailureHasTheExitStatusOfItsKindAndIsWithdrawn(t *testing.T) {
	for _, kind := range []api.Kind{api.ErrInsufficient, api.ErrDenied, api.ErrUnsupported, "of a later release"} {
		w := newWorld(t, "gpus=2", "request-id=ended")
		w.failWith(annotation.ReasonFailed, kind, "because\x1b[2J")
		w.want(render.ExitStatus(kind), "attach notebook", `because\x1b[2J`)
		w.wantAnnotations("request-id=ended")
	}
}

func TestAFailedAttachKeepsExactlyTheGPUsThatThePodHas(t *testing.T) {
	w := newWorld(t, "gpus=3", "ttl=1h")
	w.has = []api.Attachment{gpuFrom(api.SourceAnnotation)}
	w.failWith(annotation.ReasonFailed, api.ErrInsufficient, "none is free")
	w.want(4, "attach notebook -o yaml", "kind: insufficient", "--wait")
	w.wantAnnotations("container=main gpus=1 ttl=1h")
	w.failWith(annotation.ReasonRefused, api.ErrDenied, "over the limit")
	w.want(7, "attach notebook --ttl 1w")
	w.wantAnnotations("container=main gpus=1 ttl=1h")
}

func TestAttachShowsProgressAndIgnoresOtherRequestsEvents(t *testing.T) {
	w := newWorld(t)
	w.pod.Annotations[annotation.ReplyID] = "earlier"
	w.reply(annotation.ReasonFailed, api.ErrDenied, "an earlier failure", api.Result{})
	delete(w.pod.Annotations, annotation.ReplyID)
	w.serve = func(asked annotation.Request) {
		w.reply(annotation.ReasonWaiting, "", "place 1 in the queue", api.Result{})
		w.scale(asked)
	}
	w.want(0, "attach notebook --wait 1h", "place 1 in the queue")
}

func TestAnInterruptWithdrawsTheRequest(t *testing.T) {
	for left, remaining := range map[string]int{"container=main gpus=1 request-id=first": 1, "request-id=first": 0} {
		w := newWorld(t, "gpus=1", "request-id=first")
		w.has = []api.Attachment{gpuFrom(api.SourceAnnotation)}
		ctx, interrupt := context.WithCancel(t.Context())
		w.serve = func(annotation.Request) {
			w.has = w.has[:remaining] // a lease may end during the wait
			interrupt()
		}
		w.wantIn(ctx, 8, "attach notebook --wait 1h", "interrupted", "withdrawn")
		w.wantAnnotations(left)
	}
}

func TestASilentNodeIsAnErrorAndThePodsRequestIsUntouched(t *testing.T) {
	w := newWorld(t, "gpus=2")
	w.silent = true
	w.want(8, "attach notebook --reply-timeout 10ms", "node gpu-1 did not answer", "self-service is off")
	w.wantAnnotations("gpus=2")
}

func TestAWaitEndsWithItsPodOrItsRequest(t *testing.T) {
	for want, c := range map[string]struct {
		exit int
		edit func(*corev1.Pod)
		left string
	}{
		"was deleted":   {3, func(p *corev1.Pod) { p.UID, p.Annotations = "new", map[string]string{annotation.GPUs: "1"} }, "gpus=1"},
		"being deleted": {3, func(p *corev1.Pod) { p.DeletionTimestamp = new(metav1.Now()) }, ""},
		"someone else":  {8, func(p *corev1.Pod) { p.Annotations[annotation.GPUs] = "2" }, "container=main gpus=2 request-id=NEW"},
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t)
			w.serve = func(annotation.Request) {
				w.reply(annotation.ReasonWaiting, "", "waiting", api.Result{})
				c.edit(w.pod)
				w.touch()
			}
			w.want(c.exit, "attach notebook --wait 1h", want)
			w.wantAnnotations(c.left)
		})
	}
}

func TestAnUnrelatedChangeOfThePodIsRetriedAndAChangedRequestIsKept(t *testing.T) {
	w, patches := newWorld(t), 0
	w.beforePatch = func() {
		if patches++; patches%2 == 1 {
			w.touch()
		}
	}
	w.want(0, "attach notebook")

	w, patches = newWorld(t), 0
	w.beforePatch = func() {
		if patches++; patches == 2 {
			w.pod.Annotations[annotation.GPUs] = "2"
			w.touch()
		}
	}
	w.want(8, "attach notebook", "someone else")
	w.wantAnnotations("gpus=2")
}

func TestAttachLeavesAWaitingRequestAndAnotherContainersGPUsAlone(t *testing.T) {
	w := newWorld(t, "gpus=1", "wait=1h")
	w.pending = true
	w.want(5, "attach notebook", "place 3 in the queue")
	w.wantAnnotations("gpus=1 wait=1h")

	w = newWorld(t, "gpus=1", "container=main")
	w.pod.Spec.Containers, w.has = append(w.pod.Spec.Containers, corev1.Container{Name: "side"}), []api.Attachment{gpuFrom(api.SourceAnnotation)}
	w.want(2, "attach notebook -c side", "container main has")
	w.wantSubmitted()
}

func TestAMissingPermissionIsNamed(t *testing.T) {
	for forbidden, want := range map[string]string{"GET pods": "get pods", "PATCH pods": "patch pods", "GET events": "watch events"} {
		w := newWorld(t)
		w.forbidden = []string{forbidden}
		w.want(7, "attach notebook", "you may not "+want+" in namespace ml")
	}
}

func TestAttachLeavesARequestThatIsStillReserving(t *testing.T) {
	w := newWorld(t, "gpus=1")
	w.has, w.pending = []api.Attachment{gpuFrom(api.SourceAnnotation)}, true
	w.has[0].State = api.StateReserving
	w.want(5, "attach notebook", "already has a request")
	w.wantAnnotations("gpus=1")
}

func TestAFailedAttachKeepsItsGPUBesideOneThatAnOperatorHasAdded(t *testing.T) {
	w := newWorld(t, "gpus=1")
	w.has = []api.Attachment{gpuFrom(api.SourceAnnotation)}
	w.serve = func(annotation.Request) {
		w.has = append(w.has, gpuFrom(api.SourceSocket))
		w.reply(annotation.ReasonFailed, api.ErrInsufficient, "waited in vain", api.Result{})
	}
	w.want(4, "attach notebook --count 2 --wait 1m")
	w.wantAnnotations("container=main gpus=2")
}

func TestAWaitingAttachLearnsOfItsGPUsAfterItsReplyIDWasRemoved(t *testing.T) {
	w := newWorld(t)
	w.serve = func(annotation.Request) {
		w.reply(annotation.ReasonWaiting, "", "place 1 in the queue", api.Result{})
		delete(w.pod.Annotations, annotation.ReplyID)
		w.touch()
		w.has = []api.Attachment{gpuFrom(api.SourceAnnotation)} // by a daemon that has restarted, and knows no reply ID
	}
	w.want(0, "attach notebook --wait 1h")
	w.wantAnnotations("container=main gpus=1 request-id=NEW")
}
