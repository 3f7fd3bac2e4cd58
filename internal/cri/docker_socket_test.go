package cri

import (
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestTheShimsFlagNamesDockersSocket(t *testing.T) {
	for command, want := range map[string]string{
		"":                          "/var/run/docker.sock",
		"kubelet --v=2":             "/var/run/docker.sock",
		"kubelet --docker-endpoint": "/var/run/docker.sock",
		"kubelet --docker-endpoint=unix:///a.sock --v=2":                                "/a.sock",
		"cri-dockerd --docker-endpoint=unix:///a.sock --docker-endpoint unix:///b.sock": "/b.sock",
	} {
		if got, err := dockerSocketIn(strings.Fields(command)); err != nil || got != want {
			t.Errorf("%q gives %q, %v, want %q", command, got, err, want)
		}
	}
	_, err := dockerSocketIn([]string{"kubelet", "--docker-endpoint=tcp://docker.invalid:2375"})
	testenv.WantError(t, err, api.ErrUnsupported, "docker_socket")
}

func TestTheShimIsTheProcessBehindTheSocket(t *testing.T) {
	socket := testenv.SocketDir(t) + "/cri.sock"
	if got := listenerArguments(t.Context(), socket); got != nil {
		t.Errorf("got %q before anything listens", got)
	}
	listener, err := net.Listen("unix", socket)
	testenv.Must(t, err)
	defer listener.Close()
	if got := listenerArguments(t.Context(), socket); !slices.Equal(got, os.Args) {
		t.Errorf("got %q, want %q", got, os.Args)
	}
}
