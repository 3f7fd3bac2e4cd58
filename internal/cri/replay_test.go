package cri_test

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/cri"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// replay is a runtime that answers from a folder of testdata. A test may edit it before it dials.
type replay struct {
	runtimeapi.UnimplementedRuntimeServiceServer
	t          *testing.T
	folder     string
	containers []*runtimeapi.Container
	// status edits the answer about a container.
	status func(*runtimeapi.ContainerStatusResponse) error
}

func newReplay(t *testing.T, folder string) *replay {
	r := &replay{t: t, folder: folder, status: func(*runtimeapi.ContainerStatusResponse) error { return nil }}
	list, err := recorded(r, "ListContainers", &runtimeapi.ListContainersResponse{})
	testenv.Must(t, err)
	r.containers = list.Containers
	return r
}

func (r *replay) dial() *cri.Runtime {
	server, socket := grpc.NewServer(), testenv.SocketDir(r.t)+"/cri.sock"
	runtimeapi.RegisterRuntimeServiceServer(server, r)
	testenv.Serve(r.t, server, socket)
	runtime, err := cri.Dial(socket)
	testenv.Must(r.t, err)
	r.t.Cleanup(func() { testenv.Must(r.t, runtime.Close()) })
	return runtime
}

// main returns the recorded container "main" of a pod.
func (r *replay) main(pod string) (*runtimeapi.Container, target.Target) {
	c := r.containers[slices.IndexFunc(r.containers, func(c *runtimeapi.Container) bool { return recordedName(c) == pod+"-main" })]
	return c, target.Target{Namespace: "default", Pod: pod, PodUID: c.Labels["io.kubernetes.pod.uid"], Container: "main"}
}

func recordedName(c *runtimeapi.Container) string {
	return c.Labels["io.kubernetes.pod.name"] + "-" + c.Metadata.Name
}

func recorded[M proto.Message](r *replay, name string, into M) (M, error) {
	text, err := os.ReadFile(filepath.Join("testdata", r.folder, name+".json"))
	if err != nil {
		return into, status.Error(codes.NotFound, err.Error())
	}
	return into, protojson.Unmarshal(text, into)
}

func (r *replay) Version(context.Context, *runtimeapi.VersionRequest) (*runtimeapi.VersionResponse, error) {
	return recorded(r, "Version", &runtimeapi.VersionResponse{})
}

func (r *replay) Status(_ context.Context, req *runtimeapi.StatusRequest) (*runtimeapi.StatusResponse, error) {
	if !req.Verbose {
		return &runtimeapi.StatusResponse{}, nil
	}
	return recorded(r, "Status", &runtimeapi.StatusResponse{})
}

func (r *replay) ListContainers(_ context.Context, req *runtimeapi.ListContainersRequest) (*runtimeapi.ListContainersResponse, error) {
	return &runtimeapi.ListContainersResponse{Containers: slices.DeleteFunc(slices.Clone(r.containers), func(c *runtimeapi.Container) bool {
		for key, value := range req.Filter.GetLabelSelector() {
			if c.Labels[key] != value {
				return true
			}
		}
		return req.Filter.GetState() != nil && req.Filter.State.State != c.State
	})}, nil
}

func (r *replay) ContainerStatus(_ context.Context, req *runtimeapi.ContainerStatusRequest) (*runtimeapi.ContainerStatusResponse, error) {
	c := r.containers[slices.IndexFunc(r.containers, func(c *runtimeapi.Container) bool { return c.Id == req.ContainerId })]
	reply, err := recorded(r, "ContainerStatus."+recordedName(c), &runtimeapi.ContainerStatusResponse{})
	if err != nil {
		return nil, err
	}
	if !req.Verbose {
		reply.Info = nil
	}
	return reply, r.status(reply)
}

func (r *replay) ListPodSandbox(context.Context, *runtimeapi.ListPodSandboxRequest) (*runtimeapi.ListPodSandboxResponse, error) {
	list, _ := recorded(r, "ListPodSandbox", &runtimeapi.ListPodSandboxResponse{})
	// The newest sandbox has gone by the time that it is asked about.
	list.Items = append(list.Items, &runtimeapi.PodSandbox{Id: "gone", CreatedAt: 1 << 62})
	return list, nil
}

func (r *replay) PodSandboxStatus(_ context.Context, req *runtimeapi.PodSandboxStatusRequest) (*runtimeapi.PodSandboxStatusResponse, error) {
	reply, err := recorded(r, "PodSandboxStatus.notebook", &runtimeapi.PodSandboxStatusResponse{})
	if err != nil || reply.Status.Id != req.PodSandboxId || !req.Verbose {
		return nil, status.Error(codes.NotFound, "no such sandbox")
	}
	return reply, nil
}
