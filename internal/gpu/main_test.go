package gpu

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// standIn is built once, since a process stays bound to the first NVML that it calls.
var standIn struct {
	sync.Once
	dir string
	err error
}

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m, goleak.Cleanup(func(code int) {
		_ = os.RemoveAll(standIn.dir)
		os.Exit(code)
	}))
}

const procDevices = `Character devices:
  1 mem
195 nvidia
195 nvidiactl
509 nvidia-uvm

Block devices:
259 nvidia
`

// machine has two GPUs, whose minors are not their indexes.
type machine struct {
	*Driver
	t   *testing.T
	dir string
}

func newMachine(t *testing.T) machine {
	standIn.Do(func() {
		if standIn.dir, standIn.err = os.MkdirTemp("", "standin"); standIn.err != nil {
			return
		}
		if out, err := exec.Command("../../test/standin/build", standIn.dir).CombinedOutput(); err != nil {
			standIn.err = fmt.Errorf("build the stand-in: %w\n%s", err, out)
		}
	})
	testenv.Must(t, standIn.err)
	testenv.NoLeakedDescriptors(t)
	dir := t.TempDir()
	t.Setenv("NVML_STANDIN_DIR", dir)
	m := machine{New(dir, filepath.Join(standIn.dir, soname)), t, dir}
	m.set("proc/devices", procDevices)
	m.set("gpus", "GPU-a 1 00000000:10:00.0 First\nGPU-b 0 00000000:1B:00.0 Second\n")
	return m
}

func (m machine) set(file, text string) {
	testenv.Must(m.t, os.MkdirAll(filepath.Dir(filepath.Join(m.dir, file)), 0o700))
	testenv.Must(m.t, os.WriteFile(filepath.Join(m.dir, file), []byte(text), 0o600))
}
