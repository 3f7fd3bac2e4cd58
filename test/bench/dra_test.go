//go:build bench

package bench

import (
	"crypto/rand"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

const slaveClaims = testnode.DRAPath + "/namespaces/" + testnode.SlaveNamespace + "/resourceclaims"

// dra takes half as many samples as the other sections, because each detach takes seconds.
func (b *bench) dra() {
	restore := b.disableNRI()
	b.interleave((b.rounds+1)/2, trial{wanted: true, run: b.prepareClaim}, trial{wanted: true, run: b.prepareAsNode}, trial{wanted: true, run: b.attachByClaim})
	restore()
	b.restWith(b.GPUs, withDRA)
}

// attachByClaim lets the slave pod start before the detach, as prepareClaim does, since the kubelet takes longer to stop a pod that is starting.
func (b *bench) attachByClaim() {
	var got []api.Attachment
	b.timedByPhase(attach+withDRA, func() { got = b.attach(b.source, 1, false) })
	b.settle()
	b.timedByPhase(detach+withDRA, func() { b.detach(got) })
}

// prepareClaim times what every attach has to wait for on a node with DRA, and then the shortest deletion that does not stall
// the GPU's next pod. The client is the admin, because the daemon's credential may create a claim only after the pod that owns it.
func (b *bench) prepareClaim() {
	pod := b.slave.DeepCopy()
	pod.Name = "bare-gpu-" + strings.ToLower(rand.Text()[:10])
	pod.Spec.ResourceClaims[0].ResourceClaimName = &pod.Name
	pods := []*corev1.Pod{pod}
	claim := &resourcev1.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Name: pod.Name}}
	claim.Spec.Devices.Requests = []resourcev1.DeviceRequest{{Name: "gpu", Exactly: &resourcev1.ExactDeviceRequest{DeviceClassName: testnode.GPUClass}}}
	b.withoutDaemon(func() {
		b.withBare(testnode.AdminKubeconfig, testnode.SlaveNamespace, func(c *bare) {
			b.timed(preparation, func() {
				// Neither create waits for the other: the scheduler holds a pod back until its claim exists, with no back-off.
				var claiming errgroup.Group
				claiming.Go(func() error { return discard(c.send(http.MethodPost, c.server+slaveClaims, claim)) })
				c.create(pods)
				b.must(claiming.Wait())
				c.await(pods, admitted)
				c.awaitPrepared(pod)
			})
			b.settle()
			changes, err := c.send(http.MethodGet, c.server+slaveClaims+"?watch=true&fieldSelector=metadata.name="+claim.Name, nil)
			b.must(err)
			defer changes.Close()
			b.timed(deallocation, func() {
				c.delete(pods, "?gracePeriodSeconds=1")
				c.awaitDeallocated(changes)
			})
			b.must(b.API(http.MethodDelete, slaveClaims+"/"+claim.Name, nil, nil))
		})
	})
}

// prepareAsNode times the same with the daemon's credential, as the reference for the device plugin does. The admission policies
// then apply, and they make the client create the pod first, since that must own the claim.
func (b *bench) prepareAsNode() {
	pod := b.slave.DeepCopy()
	pod.Name = "bare-gpu-" + strings.ToLower(rand.Text()[:10])
	claim := &resourcev1.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Name: pod.Name + "." + b.Name, Labels: map[string]string{"gpuhotplug.io/node": b.Name}}}
	claim.Spec.Devices.Requests = []resourcev1.DeviceRequest{{Name: "gpu", Exactly: &resourcev1.ExactDeviceRequest{
		DeviceClassName: testnode.GPUClass, Selectors: []resourcev1.DeviceSelector{{CEL: &resourcev1.CELDeviceSelector{Expression: "device.driver == 'gpu.nvidia.com'"}}},
	}}}
	pod.Spec.ResourceClaims[0].ResourceClaimName = &claim.Name
	b.withoutDaemon(func() {
		b.withBare(testnode.Credential, testnode.SlaveNamespace, func(c *bare) {
			b.timed(preparation+asNode, func() {
				answer, err := c.send(http.MethodPost, c.url, pod)
				b.must(err)
				defer answer.Close()
				var created metav1.PartialObjectMetadata
				b.must(json.NewDecoder(answer).Decode(&created))
				claim.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: created.UID}}
				b.must(discard(c.send(http.MethodPost, c.server+slaveClaims, claim)))
				c.await([]*corev1.Pod{pod}, admitted)
				c.awaitPrepared(pod)
			})
			b.settle()
			b.DiscardPod(testnode.SlaveNamespace, pod.Name)
		})
	})
}

// awaitPrepared asks the kubelet until the pod's claim has a device. It fails if it exceeds the kubelet's limit.
func (c *bare) awaitPrepared(pod *corev1.Pod) {
	c.t.Helper()
	// The kubelet allows a call every 10 ms and a burst of ten, so 18 calls can come at twice that rate.
	const limitInterval, fastCalls = 10 * time.Millisecond, 18
	for calls := 1; ; calls++ {
		interval := limitInterval
		if calls < fastCalls {
			interval /= 2
		}
		next := time.After(interval)
		allocations, err := c.kubelet.List(c.ctx, &podresources.ListPodResourcesRequest{})
		c.must(err)
		for _, entry := range allocations.GetPodResources() {
			if entry.GetName() == pod.Name && hasPreparedClaim(entry) {
				return
			}
		}
		<-next
	}
}

func hasPreparedClaim(pod *podresources.PodResources) bool {
	for _, container := range pod.GetContainers() {
		for _, claim := range container.GetDynamicResources() {
			if len(claim.GetClaimResources()) > 0 {
				return true
			}
		}
	}
	return false
}

// awaitDeallocated follows the watch of an allocated claim until that claim has no allocation.
func (c *bare) awaitDeallocated(changes io.Reader) {
	c.t.Helper()
	for decoder := json.NewDecoder(changes); ; {
		var event struct{ Object resourcev1.ResourceClaim }
		if c.must(decoder.Decode(&event)); event.Object.Status.Allocation == nil {
			return
		}
	}
}
