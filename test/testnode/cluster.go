package testnode

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// ErrNotFound is the API server's 404.
var ErrNotFound = errors.New("not found")

// errConflict is the API server's 409.
var errConflict = errors.New("conflict")

// cluster is a client of the API server. Running kubectl for each poll would use most of the machine.
type cluster struct {
	url    string
	client *http.Client
}

// API calls the API server as the admin. body and result may be nil. A PATCH is a strategic merge.
func (n *Node) API(method, path string, body, result any) error {
	return n.cluster.call(method, path, body, result)
}

// Caller calls the API server as [Node.API] does.
type Caller func(method, path string, body, result any) error

// As returns a caller that uses the credential which is now in one of the node's kubeconfig files.
func (n *Node) As(kubeconfig string) Caller {
	n.t.Helper()
	return n.open(kubeconfig).call
}

func (c cluster) call(method, path string, body, result any) error {
	var text []byte
	var err error
	if body != nil {
		if text, err = json.Marshal(body); err != nil {
			return err
		}
	}
	req, err := http.NewRequest(method, c.url+path, bytes.NewReader(text))
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		req.Header.Set("Content-Type", "application/strategic-merge-patch+json")
	}
	resp, err := c.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	text, err = io.ReadAll(resp.Body)
	switch {
	case resp.StatusCode == http.StatusNotFound:
		return fmt.Errorf("%s %s: %w", method, path, ErrNotFound)
	case resp.StatusCode == http.StatusConflict:
		return fmt.Errorf("%s %s: %w: %s", method, path, errConflict, text)
	case resp.StatusCode >= http.StatusMultipleChoices:
		return fmt.Errorf("%s %s: %s", method, path, text)
	case err != nil || result == nil:
		return err
	}
	return json.Unmarshal(text, result)
}

func (n *Node) connect() {
	n.t.Helper()
	n.cluster = n.open(AdminKubeconfig)
}

func (n *Node) open(kubeconfig string) cluster {
	n.t.Helper()
	config, err := clientcmd.RESTConfigFromKubeConfig([]byte(n.Exec("cat", kubeconfig)))
	n.must(err)
	tls, err := rest.TLSConfigFor(config)
	n.must(err)
	// No connection is kept, since the API server and the whole node restart.
	transport, err := rest.HTTPWrappersForConfig(config, &http.Transport{TLSClientConfig: tls, DialContext: n.dial, DisableKeepAlives: true})
	n.must(err)
	return cluster{url: config.Host, client: &http.Client{Transport: transport, Timeout: Patience}}
}

// dial connects from inside the node's network namespace.
func (m *machine) dial(ctx context.Context, network, address string) (net.Conn, error) {
	return inNetwork(m, func() (net.Conn, error) { return new(net.Dialer).DialContext(ctx, network, address) })
}

// Dial opens a TCP connection to one of the node's own ports.
func (n *Node) Dial(address string) (net.Conn, error) {
	return n.dial(context.Background(), "tcp", address)
}

// Listen listens on a free port of the node's loopback interface.
func (n *Node) Listen() net.Listener {
	n.t.Helper()
	listener, err := inNetwork(n.machine, func() (net.Listener, error) { return net.Listen("tcp", "127.0.0.1:0") })
	n.must(err)
	return listener
}

func inNetwork[T any](m *machine, open func() (T, error)) (socket T, err error) {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", m.init.Load().Pid))
	if err != nil {
		return socket, err
	}
	defer namespace.Close()
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // It is never unlocked, so that the thread ends with the goroutine.
		if err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err == nil {
			socket, err = open()
		}
	}()
	<-done
	return socket, err
}
