package kube_test

import (
	"errors"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func answer(code int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(code)
		_, _ = io.WriteString(w, body)
	}
}

func refuse(code int, pod string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { testenv.Refuse(w, code, "no", pod) }
}

func TestOnlyTheAPIServersOwn404MeansThatAPodIsGone(t *testing.T) {
	for name, test := range map[string]struct {
		handler http.HandlerFunc
		kind    error
	}{
		"its own 404":          {refuse(404, "notebook"), nil},
		"a proxy's 404":        {http.NotFound, api.ErrUnavailable},
		"a proxy's JSON 404":   {answer(404, `{"code":404}`), api.ErrUnavailable},
		"an unknown path":      {refuse(404, ""), api.ErrUnavailable},
		"another pod's 404":    {refuse(404, "other"), api.ErrUnavailable},
		"a proxy's success":    {answer(200, `{"status":{}}`), api.ErrUnavailable},
		"a login page":         {answer(200, `<html>`), api.ErrUnavailable},
		"a truncated body":     {answer(200, `{"metadata":{"name":"notebook",`), api.ErrUnavailable},
		"too many requests":    {refuse(429, "notebook"), api.ErrUnavailable},
		"a revoked credential": {refuse(401, ""), api.ErrDenied},
		"a missing permission": {refuse(403, "notebook"), api.ErrDenied},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			c.Handle(podsPath+"notebook", test.handler)
			if _, found, err := c.Pod(t.Context(), "default", "notebook"); found || !errors.Is(err, test.kind) || errors.Is(err, api.ErrNotFound) {
				t.Errorf("got %v, %v, want %v", found, err, test.kind)
			}
		})
	}
}

func TestAServerThatIsDownIsUnavailable(t *testing.T) {
	c := newCluster(t)
	c.client(t)
	c.server.Close()
	_, _, err := c.Pod(t.Context(), "default", "notebook")
	testenv.WantError(t, err, api.ErrUnavailable, "does not answer")
}

func TestA403FromAServerThatIsStartingIsNotADenial(t *testing.T) {
	for refusals, want := range map[int32]error{1: nil, 2: api.ErrUnavailable} {
		c := newCluster(t)
		c.client(t)
		var calls atomic.Int32
		starting := func(w http.ResponseWriter, _ *http.Request) {
			if calls.Add(1) <= refusals {
				testenv.Refuse(w, http.StatusForbidden, "no roles yet", "")
				return
			}
			_, _ = io.WriteString(w, `{"metadata":{"name":"p","uid":"u"}}`)
		}
		c.HandleFunc("GET /readyz", starting)
		c.HandleFunc(podsPath+"p", starting)
		if _, _, err := c.Pod(t.Context(), "default", "p"); !errors.Is(err, want) || errors.Is(err, api.ErrDenied) {
			t.Errorf("after %d refusals: got %v, want %v", refusals, err, want)
		}
	}
}

func TestAPodIsDescribed(t *testing.T) {
	for name, test := range map[string]struct {
		body string
		want target.Pod
	}{
		"running": {
			`{"metadata":{"name":"p","uid":"u","annotations":{"kubectl.kubernetes.io/default-container":"b"}},
			  "spec":{"nodeName":"gpu-7","containers":[{"name":"a"},{"name":"b"}],"initContainers":[{"name":"i"}]}}`,
			target.Pod{UID: "u", ObjectUID: "u", Node: "gpu-7", Local: true, Containers: []string{"a", "b"}, Init: []string{"i"}, Default: "b", Grace: 30 * time.Second},
		},
		"a terminating mirror pod": {
			`{"metadata":{"name":"p","uid":"u","deletionTimestamp":"2026-01-02T03:04:05Z","annotations":{"kubernetes.io/config.mirror":"static"}},
			  "spec":{"nodeName":"gpu-8","terminationGracePeriodSeconds":-1},"status":{"phase":"Failed"}}`,
			target.Pod{UID: "static", ObjectUID: "u", Node: "gpu-8", Terminating: true, Finished: true},
		},
		"some containers have exited": {
			`{"metadata":{"name":"p","uid":"u"},
			  "spec":{"restartPolicy":"OnFailure","containers":[{"name":"ok"},{"name":"bad"}],"initContainers":[{"name":"i"},{"name":"side","restartPolicy":"Always"}]},
			  "status":{"containerStatuses":[{"name":"ok","state":{"terminated":{}}},{"name":"bad","state":{"terminated":{"exitCode":1}}}],
			    "initContainerStatuses":[{"name":"i","state":{"terminated":{}}},{"name":"side","state":{"terminated":{}}}]}}`,
			target.Pod{UID: "u", ObjectUID: "u", Containers: []string{"ok", "bad"}, Init: []string{"i", "side"}, Grace: 30 * time.Second, Done: []string{"i", "ok"}},
		},
		"an endless grace period": {
			`{"metadata":{"name":"p","uid":"u"},"spec":{"terminationGracePeriodSeconds":9223372036854775807},"status":{"phase":"Succeeded"}}`,
			target.Pod{UID: "u", ObjectUID: "u", Grace: 365 * 24 * time.Hour, Finished: true},
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			c.Handle(podsPath+"p", answer(200, test.body))
			got, found, err := c.Pod(t.Context(), "default", "p")
			if diff := cmp.Diff(test.want, got); err != nil || !found || diff != "" {
				t.Errorf("found: %v, %v (-want +got):\n%s", found, err, diff)
			}
		})
	}
}

func TestANameStaysOneSegmentOfThePath(t *testing.T) {
	c := newCluster(t)
	c.HandleFunc(podsPath+"{name}", func(w http.ResponseWriter, r *http.Request) {
		testenv.Refuse(w, http.StatusNotFound, "no such pod", r.PathValue("name"))
	})
	for _, name := range []string{".", "..", "../../../secrets", "p/exec", "p?watch=true", "p#x", "%2F", "a b\n"} {
		if _, found, err := c.Pod(t.Context(), "default", name); found || err != nil {
			t.Errorf("%q: got %v, %v", name, found, err)
		}
	}
}
