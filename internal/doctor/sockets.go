package doctor

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/gpuhotplug/gpuhotplug/internal/discover"
)

func (e *exam) runtime(ctx context.Context) findings {
	socket := e.Paths.CRISocket
	version, err := e.Runtime.Version(ctx)
	if err != nil {
		cause, remedy := explain(err)
		if theirs := e.kubeletsRuntime(); theirs != "" {
			remedy = useRuntime(theirs)
		}
		return fail(whatIsAt(socket, "CRI socket", cause), remedy)
	}
	running, err := e.Runtime.Containers(ctx)
	if err != nil {
		return fail(explain(err))
	}
	// Pods prove it right, since cri_socket is also there for when the kubelet's settings mislead.
	if e.empty = len(running) == 0; e.empty {
		if theirs := e.kubeletsRuntime(); theirs != "" {
			return fail(version+" at "+socket+" runs no pod, and is not the kubelet's runtime", useRuntime(theirs))
		}
	}
	return ok("%s at %s", version, socket)
}

func useRuntime(socket string) string {
	return "the kubelet uses " + socket + ": correct or remove cri_socket in the config file, then run `systemctl restart gpuhotplugd`"
}

// kubeletsRuntime returns the socket of the kubelet's runtime, if the daemon was told another.
func (e *exam) kubeletsRuntime() string {
	if e.Config.CRISocket == "" {
		return ""
	}
	k, err := discover.Host{Root: e.Root, Given: discover.Paths{KubeletDir: e.Config.KubeletDir}}.Find()
	if err != nil || sameFile(k.CRISocket, e.Paths.CRISocket) {
		return ""
	}
	return k.CRISocket
}

func (e *exam) kubelet(ctx context.Context) findings {
	socket := filepath.Join(e.Paths.KubeletDir, "pod-resources", "kubelet.sock")
	_, err := e.Pool.Allocations(ctx)
	if err == nil {
		return ok("PodResources at %s", socket)
	}
	cause, remedy := explain(err)
	if status.Code(err) == codes.Unimplemented {
		cause, remedy = socket+" does not serve PodResources", "set kubelet_dir in the config file to the kubelet's --root-dir"
	}
	if e.Config.KubeletDir != "" {
		if k, err := (discover.Host{Root: e.Root}).Find(); err == nil && !sameFile(k.KubeletDir, e.Paths.KubeletDir) {
			remedy = "the kubelet is in " + k.KubeletDir + ": correct or remove kubelet_dir in the config file, then run `systemctl restart gpuhotplugd`"
		}
	}
	return fail(whatIsAt(socket, "PodResources socket", cause), remedy)
}

// whatIsAt says in plain words that there is no socket at path, and otherwise returns cause.
func whatIsAt(path, what, cause string) string {
	file, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return "the " + what + " " + path + " is missing"
	case err == nil && file.Mode().Type() != fs.ModeSocket:
		return "the " + what + " " + path + " is not a socket"
	}
	return cause
}

func sameFile(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return a == b || errA == nil && errB == nil && os.SameFile(first, second)
}
