package gpu

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/gpuhotplug/gpuhotplug/internal/loader"
)

const (
	soname = "libnvidia-ml.so.1"
	// operatorReady is where the GPU Operator names the root of the driver that it has validated.
	operatorReady = "/run/nvidia/validations/driver-ready"
	// operatorRoot is that root unless the file says otherwise.
	operatorRoot = "/run/nvidia/driver"
	maxLinks     = 40
)

// findLibrary returns the path of NVML or, failing that, its name for the loader's own search.
func findLibrary(root string) string {
	multiarch := "/usr/lib/" + loader.Native().Name + "-linux-gnu"
	for _, driverRoot := range driverRoots(root) {
		// Ubuntu, Debian, and RHEL, whose /usr/lib is for 32 bits.
		for _, dir := range []string{multiarch, multiarch + "/nvidia/current", "/usr/lib64"} {
			if path, err := resolveIn(filepath.Join(root, driverRoot), filepath.Join(dir, soname)); err == nil {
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

// resolveIn follows links as a process with that root would: those of Debian's alternatives are absolute.
func resolveIn(root, path string) (string, error) {
	for range maxLinks {
		target, err := os.Readlink(filepath.Join(root, path))
		if errors.Is(err, syscall.EINVAL) { // it is there, and no link
			return filepath.Join(root, path), nil
		} else if err != nil {
			return "", err
		}
		if !filepath.IsAbs(target) {
			target = filepath.Join(filepath.Dir(path), target)
		}
		path = target
	}
	return "", syscall.ELOOP
}
