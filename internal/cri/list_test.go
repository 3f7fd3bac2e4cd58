package cri_test

import (
	"slices"
	"testing"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestNamesAreThoseOfTheKubeletsRunningContainers(t *testing.T) {
	for _, folder := range []string{containerd, crio, criDockerd, dockershim} {
		r := newReplay(t, folder)
		running, notebook := r.main("notebook")
		ended, _ := r.main("privileged")
		ended.State = runtimeapi.ContainerState_CONTAINER_EXITED
		r.containers = []*runtimeapi.Container{running, ended, running, {Id: "of no pod", State: running.State}}
		names, err := r.dial().Names(t.Context())
		testenv.Must(t, err)
		if !slices.Equal(names, []api.ContainerRef{{Namespace: notebook.Namespace, Pod: "notebook", Container: "main"}}) {
			t.Errorf("%s: got %+v", folder, names)
		}
	}
}
