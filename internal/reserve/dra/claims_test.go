package dra

import (
	"testing"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestOnlyTheAPIServerCanSayThatAClaimIsMissing(t *testing.T) {
	const path = "namespaces/gpuhotplug/resourceclaims/slave.gpu-7"
	node, server := newNode(t)
	server.publish(slice("p", 1, gpu("0")))
	_, err := node.Devices(t.Context()) // this connects, which reads the node's name
	must(t, err)
	want := func(want ClaimState) {
		t.Helper()
		if state, err := node.Claim(t.Context(), "slave"); state != want || err != nil {
			t.Errorf("got %v, %v, want %v", state, err, want)
		}
	}
	want(Missing)
	claim := allocatedClaim()
	claim.Name = "slave.gpu-7"
	server.put(path, claim)
	want(Allocated)
	claim.Status.Allocation = nil
	server.put(path, claim)
	want(Pending)

	server.put(path, map[string]string{"proxy": "says hello"})
	_, err = node.Claim(t.Context(), "slave")
	testenv.WantError(t, err, api.ErrUnavailable, "get a ResourceClaim")
}
