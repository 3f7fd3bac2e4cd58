//go:build bench

package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/watch"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// pollInterval spreads the kubelet's burst of ten calls over the time that it takes to admit a pod.
const pollInterval = 2 * time.Millisecond

// bare is a client of one namespace's pods that does the least it can. It shares no code with the daemon,
// so that tuning the daemon does not change the reference.
type bare struct {
	*bench
	ctx     context.Context
	server  string
	url     string
	client  *http.Client
	kubelet podresources.PodResourcesListerClient
	events  chan podEvent
	seen    map[string]*corev1.Pod
	// lastEvent is when the watch delivered the event that was processed last.
	lastEvent time.Time
}

type podEvent struct {
	Type   watch.EventType
	Object *corev1.Pod
	at     time.Time
}

// withBare calls do with a client whose connections and watch are open.
func (b *bench) withBare(kubeconfig, namespace string, do func(*bare)) {
	ctx, cancel := context.WithTimeout(b.t.Context(), testnode.Patience)
	defer cancel()
	conn, err := grpc.NewClient("unix://"+b.Path("/var/lib/kubelet/pod-resources/kubelet.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	b.must(err)
	defer conn.Close()
	server, client := b.WarmClient(kubeconfig)
	defer utilnet.CloseIdleConnectionsFor(client.Transport)
	c := &bare{
		bench: b, ctx: ctx, server: server, url: server + "/api/v1/namespaces/" + namespace + "/pods", client: client,
		kubelet: podresources.NewPodResourcesListerClient(conn), events: make(chan podEvent, 1024), seen: map[string]*corev1.Pod{},
	}
	stream, err := c.send(http.MethodGet, c.url+"?watch=true", nil)
	b.must(err)
	defer stream.Close()
	go func() {
		defer close(c.events)
		for decoder := json.NewDecoder(stream); ; {
			var event podEvent
			if decoder.Decode(&event) != nil {
				return
			}
			event.at = time.Now()
			c.events <- event
		}
	}()
	c.awaitDevices(nil, 0)
	do(c)
}

func (c *bare) send(method, url string, object any) (io.ReadCloser, error) {
	var body bytes.Buffer
	if object != nil {
		if err := json.NewEncoder(&body).Encode(object); err != nil {
			return nil, err
		}
	}
	req, err := http.NewRequestWithContext(c.ctx, method, url, &body)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := c.client.Do(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode >= http.StatusMultipleChoices {
		defer resp.Body.Close()
		text, _ := io.ReadAll(resp.Body) // The status is enough if this fails.
		return nil, fmt.Errorf("%s %s: %s: %s", method, req.URL, resp.Status, text)
	}
	return resp.Body, nil
}

// each sends a request for every pod at once, and reads the answers.
func (c *bare) each(pods []*corev1.Pod, send func(*corev1.Pod) (io.ReadCloser, error)) {
	var calls errgroup.Group
	for _, pod := range pods {
		calls.Go(func() error { return discard(send(pod)) })
	}
	c.must(calls.Wait())
}

func discard(answer io.ReadCloser, err error) error {
	if err != nil {
		return err
	}
	defer answer.Close()
	_, err = io.Copy(io.Discard, answer)
	return err
}

func (c *bare) create(pods []*corev1.Pod) {
	c.each(pods, func(pod *corev1.Pod) (io.ReadCloser, error) { return c.send(http.MethodPost, c.url, pod) })
}

func (c *bare) delete(pods []*corev1.Pod, query string) {
	c.each(pods, func(pod *corev1.Pod) (io.ReadCloser, error) {
		return c.send(http.MethodDelete, c.url+"/"+pod.Name+query, nil)
	})
}

// await follows the watch until every pod is in a state. state gets nil for a pod that does not exist.
func (c *bare) await(pods []*corev1.Pod, state func(*corev1.Pod) bool) {
	c.t.Helper()
	for _, pod := range pods {
		for !state(c.seen[pod.Name]) {
			event, open := <-c.events
			if !open {
				c.t.Fatalf("the watch ended while pod %s was %v", pod.Name, c.seen[pod.Name])
			}
			if c.seen[event.Object.Name], c.lastEvent = event.Object, event.at; event.Type == watch.Deleted {
				delete(c.seen, event.Object.Name)
			}
		}
	}
}

func listed(pod *corev1.Pod) bool   { return pod != nil }
func admitted(pod *corev1.Pod) bool { return pod != nil && pod.Status.StartTime != nil }
func running(pod *corev1.Pod) bool  { return pod != nil && pod.Status.Phase == corev1.PodRunning }
func gone(pod *corev1.Pod) bool     { return pod == nil }

// awaitDevices asks the kubelet until the pods have this many GPUs in total.
func (c *bare) awaitDevices(pods []*corev1.Pod, want int) {
	c.t.Helper()
	for ; ; time.Sleep(pollInterval) {
		allocations, err := c.kubelet.List(c.ctx, &podresources.ListPodResourcesRequest{})
		if status.Code(err) == codes.ResourceExhausted {
			continue
		}
		c.must(err)
		has, got := map[string]int{}, 0
		for _, entry := range allocations.GetPodResources() {
			for _, container := range entry.GetContainers() {
				for _, devices := range container.GetDevices() {
					has[entry.GetName()] += len(devices.GetDeviceIds())
				}
			}
		}
		for _, pod := range pods {
			got += has[pod.Name]
		}
		if got == want {
			return
		}
	}
}
