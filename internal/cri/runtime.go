// Package cri asks the container runtime which container runs under a pod's UID and a name.
package cri

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/device"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
	"github.com/gpuhotplug/gpuhotplug/internal/unixrpc"
)

// The labels that the kubelet puts on every container.
const (
	namespaceLabel = "io.kubernetes.pod.namespace"
	podLabel       = "io.kubernetes.pod.name"
	podUIDLabel    = "io.kubernetes.pod.uid"
	containerLabel = "io.kubernetes.container.name"
)

// Container is one run of a container.
type Container struct {
	ID         string
	PID        int
	Privileged bool
	// Devices are those that the runtime gave it at its start.
	Devices []device.Number
}

// Runtime is a container runtime, which need not be running.
type Runtime struct {
	conn    *grpc.ClientConn
	service runtimeapi.RuntimeServiceClient
}

// Dial returns the runtime at socket.
func Dial(socket string) (*Runtime, error) {
	conn, err := unixrpc.Dial(socket, "the container runtime", "start it, or set cri_socket in the config file")
	if err != nil {
		return nil, err
	}
	return &Runtime{conn: conn, service: runtimeapi.NewRuntimeServiceClient(conn)}, nil
}

// Close ends the connection.
func (r *Runtime) Close() error { return r.conn.Close() }

// Version returns the runtime's name and version.
func (r *Runtime) Version(ctx context.Context) (string, error) {
	reply, err := r.service.Version(ctx, &runtimeapi.VersionRequest{})
	if err != nil {
		return "", err
	}
	return reply.GetRuntimeName() + " " + reply.GetRuntimeVersion(), nil
}

// Running returns the target's running container, or false when there is none.
func (r *Runtime) Running(ctx context.Context, t target.Target) (Container, bool, error) {
	list, err := r.service.ListContainers(ctx, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{
		State:         &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING},
		LabelSelector: map[string]string{namespaceLabel: t.Namespace, podLabel: t.Pod, podUIDLabel: t.PodUID, containerLabel: t.Container},
	}})
	if err != nil {
		return Container{}, false, err
	}
	// While a sandbox is being replaced, the old one's container can still be listed.
	var newest *runtimeapi.Container
	for _, c := range list.GetContainers() {
		if newest == nil || c.GetCreatedAt() > newest.GetCreatedAt() {
			newest = c
		}
	}
	if newest == nil {
		return Container{}, false, nil
	}
	reply, err := r.service.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: newest.GetId(), Verbose: true})
	if status.Code(err) == codes.NotFound || err == nil && reply.GetStatus().GetState() != runtimeapi.ContainerState_CONTAINER_RUNNING {
		return Container{}, false, nil
	} else if err != nil {
		return Container{}, false, err
	}
	c, err := parseInfo(reply.GetInfo()["info"])
	c.ID = newest.GetId()
	return c, err == nil, err
}

// parseInfo reads the verbose part of a container's status, whose shape the CRI leaves to each runtime.
func parseInfo(text string) (Container, error) {
	var info struct {
		PID         int
		RuntimeSpec specs.Spec
		Privileged  bool // CRI-O
		Config      struct {
			Linux struct {
				SecurityContext struct{ Privileged bool } `json:"security_context"` // containerd
			}
		}
	}
	if text != "" {
		if err := json.Unmarshal([]byte(text), &info); err != nil {
			return Container{}, fmt.Errorf("read the runtime's container status: %w", err)
		}
	}
	if info.PID <= 0 {
		return Container{}, api.Errorf(api.ErrUnsupported, "the container runtime does not tell a container's PID: use containerd on this node")
	}
	c := Container{PID: info.PID, Privileged: info.Privileged || info.Config.Linux.SecurityContext.Privileged}
	if linux := info.RuntimeSpec.Linux; linux != nil {
		for _, d := range linux.Devices {
			if d.Type == "c" {
				c.Devices = append(c.Devices, device.Number{Major: uint32(d.Major), Minor: uint32(d.Minor)})
			}
		}
	}
	return c, nil
}
