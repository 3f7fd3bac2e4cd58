package testnode

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"
)

// Allocations maps each GPU's UUID to the pods that the kubelet has allocated it to, as NAMESPACE/NAME.
// A device of a ResourceClaim counts once the DRA driver has prepared it.
func (n *Node) Allocations() (map[string][]string, error) {
	socket := n.Path("/var/lib/kubelet/pod-resources/kubelet.sock")
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	list, err := podresources.NewPodResourcesListerClient(conn).List(ctx, &podresources.ListPodResourcesRequest{})
	if err != nil {
		return nil, fmt.Errorf("list PodResources: %w", err)
	}
	allocations := map[string][]string{}
	for _, pod := range list.GetPodResources() {
		for _, container := range pod.GetContainers() {
			uuids, err := n.allocatedTo(container)
			if err != nil {
				return nil, err
			}
			for _, uuid := range uuids {
				allocations[uuid] = append(allocations[uuid], pod.GetNamespace()+"/"+pod.GetName())
			}
		}
	}
	return allocations, nil
}

func (n *Node) allocatedTo(container *podresources.ContainerResources) (uuids []string, err error) {
	for _, devices := range container.GetDevices() {
		for _, id := range devices.GetDeviceIds() {
			id, _, _ = strings.Cut(id, "::") // A replica counts as its GPU.
			uuids = append(uuids, id)
		}
	}
	for _, claim := range container.GetDynamicResources() {
		for _, device := range claim.GetClaimResources() {
			uuid, err := n.deviceUUID(device.GetDeviceName())
			if err != nil {
				return nil, err
			}
			if !slices.Contains(uuids, uuid) { // The kubelet lists a device again when it prepares the claim after a reboot.
				uuids = append(uuids, uuid)
			}
		}
	}
	return uuids, nil
}
