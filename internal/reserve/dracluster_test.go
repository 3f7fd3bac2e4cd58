package reserve

import (
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"os"
	"path"
	"slices"

	resourcev1 "k8s.io/api/resource/v1"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve/dra"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// The cluster's side of DRA. Every claim is allocated the device gpu-0 as soon as it is created.

// startDriver makes the DRA driver's socket answer until stop is called.
func (c *cluster) startDriver() (stop func()) {
	must(c.t, os.MkdirAll(c.dir+"/plugins/gpu.nvidia.com", 0o700))
	must(c.t, os.MkdirAll(c.dir+"/plugins_registry", 0o700))
	listener, err := net.Listen("unix", c.dir+"/plugins_registry/gpu.nvidia.com-reg.sock")
	must(c.t, err)
	stop = func() { listener.Close() }
	c.t.Cleanup(stop)
	return stop
}

// startWithDRA returns a pool that has detected the DRA driver.
func (c *cluster) startWithDRA() (_ *Pool, stopDriver func()) {
	c.noPlugin, stopDriver = true, c.startDriver()
	pool := c.start()
	_, err := pool.Allocatable(c.t.Context())
	must(c.t, err)
	return pool, stopDriver
}

func (c *cluster) serveDRA(w http.ResponseWriter, r *http.Request) {
	if r.FormValue("watch") == "true" {
		events := new([]any)
		if r.URL.Path == dra.ClaimsPath {
			events = &c.claimEvents
		}
		c.watch(w, r, events)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch name := path.Base(r.URL.Path); {
	case name == "resourceslices":
		list := resourcev1.ResourceSliceList{Items: make([]resourcev1.ResourceSlice, 1)}
		list.Kind, list.ResourceVersion, list.Items[0].Spec.Devices = "ResourceSliceList", "0", []resourcev1.Device{
			publishedDevice("gpu-0", "gpu", "GPU-0", ""), publishedDevice("mig-0", "mig", "MIG-0", "1g.10gb+me"),
		}
		testenv.Reply(w, list)
	case path.Base(path.Dir(r.URL.Path)) == "deviceclasses":
		testenv.Reply(w, resourcev1.DeviceClass{})
	case r.Method == http.MethodPost:
		var claim resourcev1.ResourceClaim
		if err := json.NewDecoder(r.Body).Decode(&claim); err != nil {
			c.t.Error(err)
		}
		if c.refuseClaims {
			testenv.Refuse(w, http.StatusForbidden, "exceeded quota: claims", "")
			return
		}
		claim.Status.Allocation = &resourcev1.AllocationResult{}
		c.claims[claim.Name] = claim
		c.emitClaim("ADDED", claim)
	case name == "resourceclaims":
		list := resourcev1.ResourceClaimList{Items: slices.Collect(maps.Values(c.claims))}
		list.Kind, list.ResourceVersion = "ResourceClaimList", fmt.Sprint(len(c.claimEvents))
		testenv.Reply(w, list)
	case c.claims[name].Name != "":
		testenv.Reply(w, c.claims[name])
	default:
		w.WriteHeader(http.StatusNotFound)
		testenv.Reply(w, map[string]any{"kind": "Status", "code": http.StatusNotFound, "details": map[string]string{"kind": "resourceclaims", "name": name}})
	}
}

func publishedDevice(name, kind, uuid, profile string) resourcev1.Device {
	return resourcev1.Device{Name: name, Attributes: map[resourcev1.QualifiedName]resourcev1.DeviceAttribute{
		"type": {StringValue: &kind}, "uuid": {StringValue: &uuid}, "profile": {StringValue: &profile},
	}}
}

// deleteClaim removes a slave pod's claim, if it has one. The caller holds the lock.
func (c *cluster) deleteClaim(slave string) {
	if claim, ok := c.claims[kube.ClaimName(slave, "gpu-7")]; ok {
		delete(c.claims, claim.Name)
		c.emitClaim("DELETED", claim)
	}
}

func (c *cluster) emitClaim(kind string, claim resourcev1.ResourceClaim) {
	claim.ResourceVersion = fmt.Sprint(len(c.claimEvents) + 1)
	c.claimEvents = append(c.claimEvents, map[string]any{"type": kind, "object": claim})
	c.wakeWatches()
}

// claimingPod is a pod for which the driver has prepared gpu-0.
func claimingPod(namespace, name string) *podresources.PodResources {
	pod := podWith(namespace, name)
	pod.Containers[0].DynamicResources = []*podresources.DynamicResource{{
		ClaimNamespace: namespace, ClaimName: name, ClaimResources: []*podresources.ClaimResource{{DriverName: kube.DRADriver, DeviceName: "gpu-0"}},
	}}
	return pod
}
