package testnode

import (
	"context"
	"fmt"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"
)

// Allocations returns the kubelet's books: for each GPU's UUID, the pods that have it, as NAMESPACE/NAME.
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
	books := map[string][]string{}
	for _, pod := range list.GetPodResources() {
		for _, container := range pod.GetContainers() {
			for _, devices := range container.GetDevices() {
				for _, id := range devices.GetDeviceIds() {
					id, _, _ = strings.Cut(id, "::") // a replica counts as its GPU
					books[id] = append(books[id], pod.GetNamespace()+"/"+pod.GetName())
				}
			}
		}
	}
	return books, nil
}
