package selfservice

import (
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// requestOf returns what the manager would get for a pod, or a request for nothing and the reason why the pod is refused.
func requestOf(pod *corev1.Pod, settings config.SelfService) (target.AnnotationRequest, string) {
	req, refusal := annotation.Parse(pod)
	if overLimit := checkLimits(req, settings); overLimit != "" {
		req, refusal = annotation.Empty(req.Target), overLimit
	}
	return withSettings(req, settings), refusal
}

func TestAnnotationsBecomeARequest(t *testing.T) {
	want := target.AnnotationRequest{
		Target: target.Target{Namespace: "ml", Pod: "a", PodUID: "uid-a", Container: "main"}, Count: 2,
		Terms: target.Terms{Annotated: true, TTL: api.Duration(8 * time.Hour)}, NamespaceLimit: 4, Patience: time.Minute,
	}
	check := func(annotations ...string) {
		t.Helper()
		if got, refusal := requestOf(newPod("ml/a", annotations...), settings()); !reflect.DeepEqual(got, want) || refusal != "" {
			t.Errorf("%q: got %+v and %q, want %+v", annotations, got, refusal, want)
		}
	}
	check("gpus=2")
	check("gpus= 2 ")
	check("gpus=02\r\n", "ttl=", "container=", "idle=0", "idle-policy=compute")
	want.RequestID = "x y"
	want.Terms = target.Terms{Annotated: true, TTL: api.Duration(24 * time.Hour), Idle: api.Duration(time.Minute), IdlePolicy: api.IdleCompute}
	check("gpus=2", "container=main", "ttl= 24h", "idle=1m", "idle-policy=compute", "request-id=x y")
	want = target.AnnotationRequest{Target: want.Target.WholePod()}
	check("ttl=1h")
	check("gpus=0", "ttl=never", "container=none")
}

func TestBadAnnotationsAreRefusedWithTheReason(t *testing.T) {
	for want, cases := range map[string][]string{
		"is not a count":        {"gpus=", "gpus=two", "gpus=-1", "gpus=+1", "gpus=1.0", "gpus=1 1", "gpus=0x1", "gpus=٢", `gpus="1"`},
		"limit of 2 for a pod":  {"gpus=3", "gpus=18446744073709551617"},
		"too long or not":       {"gpus=" + strings.Repeat("1", 256<<10), "request-id=" + strings.Repeat("x", annotation.MaxValue+1), "request-id=\x1b[2J", "ttl=\xff"},
		"at most 24h":           {"ttl=24h1s", "ttl=0"},
		"is not a duration":     {"ttl=8", "ttl=1mo", "ttl=-1h", "wait=-1s", "wait=2y", "wait=soon", "idle=1ns", "idle=2562047h"},
		"use unheld or compute": {"idle-policy=never"},
		"choose one of main":    {"container=../b"},
		"a static pod cannot":   {corev1.MirrorPodAnnotationKey + "=uid-b", corev1.MirrorPodAnnotationKey + "="},
	} {
		for _, entry := range cases {
			req, refusal := requestOf(newPod("ml/a", "gpus=1", entry), settings())
			if !strings.Contains(refusal, want) || req.Count != 0 || req.Target.PodUID != "uid-a" {
				t.Errorf("%.60q: got %+v and %q, want %q", entry, req, refusal, want)
			}
		}
	}
}

func TestLimitsFollowTheSettings(t *testing.T) {
	s := settings()
	s.MaxPerPod, s.MaxTTL, s.DefaultIdle = 8, time.Hour, time.Minute
	if _, refusal := requestOf(newPod("ml/a", "gpus=5"), s); !strings.Contains(refusal, "limit of 4 for a namespace") {
		t.Errorf("more than the namespace could ever have: got %q", refusal)
	}
	want := target.Terms{Annotated: true, TTL: api.Duration(time.Hour), Idle: api.Duration(time.Minute), IdlePolicy: api.IdleUnheld}
	for _, s.DefaultTTL = range []time.Duration{0, 2 * time.Hour} {
		if req, _ := requestOf(newPod("ml/a", "gpus=1"), s); req.Terms != want {
			t.Errorf("a default of %v over the limit: got %+v", s.DefaultTTL, req.Terms)
		}
	}
	s.MaxTTL = 0
	if req, _ := requestOf(newPod("ml/a", "gpus=1", "ttl=0", "idle=0"), s); req.Terms != (target.Terms{Annotated: true}) {
		t.Errorf("no limit: got %+v", req.Terms)
	}
}

func TestContainerIsTheNamedOrTheDefaultOne(t *testing.T) {
	const byDefault = "kubectl.kubernetes.io/default-container="
	for annotations, want := range map[string]string{
		"container=side": "side", byDefault + "side": "side", byDefault + "side container=main": "main", "": "", byDefault + "none": "",
	} {
		pod := newPod("ml/a", strings.Fields("gpus=1 "+annotations)...)
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "side"})
		if req, refusal := requestOf(pod, settings()); req.Target.Container != want || (want == "") != strings.Contains(refusal, "one of main, side") {
			t.Errorf("%q: got %+v and %q", annotations, req, refusal)
		}
	}
}

func FuzzNoAnnotationPassesALimit(f *testing.F) {
	f.Add(" 2 ", "1h", "15m", "id")
	f.Add("1", "0", "-0", "\n")
	f.Add("\x1b", "1e9h", ".5s", "")
	f.Fuzz(func(t *testing.T, gpus, ttl, idle, id string) {
		s := settings()
		req, refusal := requestOf(newPod("ml/a", "gpus="+gpus, "ttl="+ttl, "idle="+idle, "request-id="+id), s)
		lease := time.Duration(req.Terms.TTL)
		if req.Count < 0 || req.Count > s.MaxPerPod || req.Count > 0 && (lease <= 0 || lease > s.MaxTTL) || len(req.RequestID) > annotation.MaxValue {
			t.Errorf("got %+v", req)
		}
		if len(refusal) > maxMessage || strings.ContainsFunc(refusal, unicode.IsControl) {
			t.Errorf("the refusal is %q", refusal)
		}
	})
}
