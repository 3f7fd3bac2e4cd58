package kube_test

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestAWrongCredentialIsRefusedUntilItIsReplaced(t *testing.T) {
	for name, test := range map[string]struct {
		node, token string
		kind        api.Kind
		text        string
	}{
		"an admin's":                 {"gpu-7", "admin", api.ErrDenied, "administrator's"},
		"an admin's service account": {"gpu-7", testenv.Token("kube-system:admin"), api.ErrDenied, "administrator's"},
		"another node's":             {"gpu-8", ownToken, api.ErrUnavailable, "another boot ID"},
		"an unknown node's":          {"gpu-9", ownToken, api.ErrUnavailable, "does not have"},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			for range 2 { // the second time, the wrong credential replaces a good one
				testenv.WriteKubeconfig(t, c.kubeconfig, c.server, test.node, test.token)
				_, _, err := c.Connect(t.Context())
				testenv.WantError(t, err, test.kind, test.text)
				testenv.WantError(t, err, test.kind, "gpuhotplugctl setup")
				if c.NodeName() != "" && c.NodeName() != "gpu-7" {
					t.Errorf("the node is %q", c.NodeName())
				}
				testenv.WriteKubeconfig(t, c.kubeconfig, c.server, "gpu-7", ownToken)
				c.client(t)
			}
		})
	}
}

func TestTheCredentialIsReadAgainOnlyWhenItsFileChanges(t *testing.T) {
	c := newCluster(t)
	if first := c.client(t); c.client(t) != first || c.NodeName() != "gpu-7" {
		t.Errorf("the client was replaced, or the node is %q", c.NodeName())
	}
	testenv.WriteKubeconfig(t, c.kubeconfig, c.server, "gpu-7", "modest")
	if token := c.client(t).Config().BearerToken; token != "modest" {
		t.Errorf("the token is %q", token)
	}
	must(t, os.Remove(c.kubeconfig))
	_, _, err := c.Connect(t.Context())
	testenv.WantError(t, err, api.ErrUnavailable, "no credential")
	must(t, os.WriteFile(c.kubeconfig, []byte("{"), 0o600))
	_, _, err = c.Connect(t.Context())
	testenv.WantError(t, err, api.ErrUnavailable, "read kubeconfig")
}

func TestTheClientKeepsWorkingWhileTheNodeIsDeletedAndAfterItRegistersAgain(t *testing.T) {
	c := newCluster(t)
	var deleted atomic.Bool
	c.HandleFunc("GET /api/v1/nodes/gpu-7", func(w http.ResponseWriter, _ *http.Request) {
		if deleted.Load() {
			replyNoNode(w, "gpu-7")
		} else {
			replyNode(w, "gpu-7")
		}
	})
	c.client(t)

	deleted.Store(true)
	c.client(t)
	_, err := c.Node(t.Context())
	testenv.WantError(t, err, kube.ErrNoNode, "restart the kubelet")
	testenv.WriteKubeconfig(t, c.kubeconfig, c.server, "gpu-7", "modest")
	if token := c.client(t).Config().BearerToken; token != "modest" {
		t.Errorf("the token is %q, want the one that replaced it", token)
	}
	// A daemon that starts now cannot check that the credential is this machine's.
	restarted := kube.NewCluster(c.kubeconfig, "boot of gpu-7")
	_, _, err = restarted.Connect(t.Context())
	testenv.WantError(t, err, api.ErrUnavailable, "does not have")

	deleted.Store(false)
	for _, cluster := range []*kube.Cluster{c.Cluster, restarted} {
		_, err = cluster.Node(t.Context())
		must(t, err)
	}
}

func TestConcurrentCallersShareOneCheckOfTheCredential(t *testing.T) {
	c := newCluster(t)
	var checks atomic.Int32
	asked, answer := make(chan struct{}), make(chan struct{})
	c.HandleFunc("GET /api/v1/nodes/gpu-7", func(w http.ResponseWriter, _ *http.Request) {
		if checks.Add(1) == 1 {
			close(asked)
		}
		<-answer
		replyNode(w, "gpu-7")
	})
	// The caller that began the check leaves, and that must not fail it for the others.
	first, leave := context.WithCancel(t.Context())
	go func() {
		<-asked
		leave()
	}()
	_, _, err := c.Connect(first)
	testenv.WantError(t, err, api.ErrUnavailable, "does not answer")

	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() {
			if _, _, err := c.Connect(t.Context()); err != nil {
				t.Error(err)
			}
		})
	}
	close(answer)
	if callers.Wait(); checks.Load() != 1 {
		t.Errorf("the credential was checked %d times", checks.Load())
	}
}

func TestCloseEndsTheConnection(t *testing.T) {
	c := newCluster(t)
	var closed atomic.Bool
	server := httptest.NewUnstartedServer(c.ServeMux)
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) { closed.Store(state == http.StateClosed) }
	server.StartTLS()
	defer server.Close()
	testenv.WriteKubeconfig(t, c.kubeconfig, server, "gpu-7", ownToken)
	c.client(t)
	testenv.Eventually(t, "the connection is closed", func() bool {
		must(t, c.Close())
		return closed.Load()
	})
}

func TestACheckThatTheServerWasTooBusyForIsRepeatedOnTheSameConnection(t *testing.T) {
	c := newCluster(t)
	server := httptest.NewUnstartedServer(c.ServeMux)
	server.EnableHTTP2 = true // HTTP/1.1 gives up a connection whose response was not read to its end
	server.StartTLS()
	defer server.Close()
	testenv.WriteKubeconfig(t, c.kubeconfig, server, "gpu-7", ownToken)
	var busy atomic.Bool
	from := make(chan string, 2)
	c.HandleFunc("GET /api/v1/nodes/gpu-7", func(w http.ResponseWriter, r *http.Request) {
		if from <- r.RemoteAddr; busy.Load() {
			w.WriteHeader(http.StatusTooManyRequests)
			testenv.Reply(w, map[string]any{"kind": "Status", "code": http.StatusTooManyRequests, "details": map[string]int{"retryAfterSeconds": 60}})
		} else {
			replyNode(w, "gpu-7")
		}
	})
	busy.Store(true)
	if _, _, err := c.Connect(t.Context()); err == nil || c.NodeName() != "" {
		t.Fatalf("the credential was accepted unchecked, for the node %q", c.NodeName())
	}
	busy.Store(false)
	c.client(t)
	if first, second := <-from, <-from; first != second {
		t.Errorf("the checks came from %s and %s", first, second)
	}
}
