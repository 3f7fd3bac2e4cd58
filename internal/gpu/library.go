package gpu

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/gpuhotplug/gpuhotplug/internal/loader"
)

const (
	soname = "libnvidia-ml.so.1"
	// operatorReady is where the GPU Operator names the root of the driver that it has validated.
	operatorReady = "/run/nvidia/validations/driver-ready"
	// operatorRoot is that root unless the file says otherwise.
	operatorRoot = "/run/nvidia/driver"
)

// findLibrary returns the path of NVML or, failing that, its name for the loader's own search.
func findLibrary(root string) string {
	multiarch := "/usr/lib/" + loader.Native().Name + "-linux-gnu"
	for _, driverRoot := range driverRoots(root) {
		// Ubuntu, Debian, and RHEL, whose /usr/lib is for 32 bits.
		for _, dir := range []string{multiarch, multiarch + "/nvidia/current", "/usr/lib64"} {
			if path := loader.Resolve(filepath.Join(root, driverRoot), filepath.Join(dir, soname)); path != "" {
				return path
			}
		}
	}
	return soname
}

func driverRoots(root string) []string {
	text, err := os.ReadFile(filepath.Join(root, operatorReady))
	if err != nil {
		return []string{"/", operatorRoot}
	}
	for line := range strings.Lines(string(text)) {
		if named, ok := strings.CutPrefix(strings.TrimSpace(line), "NVIDIA_DRIVER_ROOT="); ok {
			return []string{strings.Trim(named, `"'`)}
		}
	}
	return []string{operatorRoot, "/"}
}
