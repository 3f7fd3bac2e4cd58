package kube_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestAResponseIsReadToItsEnd(t *testing.T) {
	c := newCluster(t)
	aborted := make(chan bool, 1)
	c.HandleFunc("GET "+podsPath+"notebook", func(w http.ResponseWriter, r *http.Request) {
		testenv.Reply(w, map[string]string{"kind": "Pod"})
		select {
		case <-r.Context().Done():
			aborted <- true
		case <-time.After(100 * time.Millisecond):
			aborted <- false
		}
	})
	must(t, c.client(t).Get(t.Context(), podsPath+"notebook", new(map[string]string)))
	if <-aborted {
		t.Error("the client aborted the request once it had the object")
	}
}
