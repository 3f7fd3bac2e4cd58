package container

import (
	"errors"
	"fmt"
	"os"
	"path"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/cyphar/filepath-securejoin/pathrs-lite"
	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/linux"
	"github.com/gpuhotplug/gpuhotplug/internal/linux/loader"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/driverfiles"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// withFiles runs a test on a pod that has glibc. The cgroup version does not matter here.
func withFiles(t *testing.T, test func(*testing.T, pod, *Files)) {
	if f, err := pathrs.OpenInRoot("/", "/"); err == nil { // pathrs keeps a descriptor open after its first use
		f.Close()
	}
	testenv.OnCgroups(t, func(t *testing.T, c testenv.Cgroup) {
		p, source := startPod(t, c), t.TempDir()+"/libcuda.so.580.1"
		for _, name := range []string{source, p.init.Path(loader.Native().Interpreter), p.init.Path("/lib/libc.so.6")} {
			must(t, os.MkdirAll(path.Dir(name), 0o755))
			must(t, os.WriteFile(name, []byte("library"), 0o644))
		}
		set := driverfiles.Set{Version: "580.1", Files: []driverfiles.File{{Source: source, Names: []string{path.Base(source), "libcuda.so.1"}}}}
		test(t, p, p.Files(func() (driverfiles.Set, error) { return set, nil }))
	}, "v2")
}

func wantAdvice(t *testing.T, p pod, files *Files, code, phrase string) {
	t.Helper()
	if got := files.Advice(p.ref, nil); len(got) != 1 || got[0].Code != code || !strings.Contains(got[0].Message, phrase) {
		t.Errorf("got %+v, want only %s with %q", got, code, phrase)
	}
}

func TestAdviceNamesEachProblem(t *testing.T) {
	withFiles(t, func(t *testing.T, p pod, files *Files) {
		bare := p.Files(func() (driverfiles.Set, error) { return driverfiles.Set{}, errors.New("the node has none") })
		if changed, err := bare.Inject(p.ref); changed || err != nil {
			t.Errorf("on a host without files: got %v, %v", changed, err)
		}
		wantAdvice(t, p, bare, api.WarnNoDriverFiles, "the node has none")

		_, err := files.Inject(p.ref)
		must(t, err)
		if got := bare.Advice(p.ref, nil); len(got) > 0 {
			t.Errorf("got %+v for a container that keeps what the node has lost", got)
		}

		files.SetEnvironment(p.ref.ID, []string{"LD_LIBRARY_PATH=/stubs"})
		must(t, os.Mkdir(p.init.Path("/stubs"), 0o755))
		p.init.Do("symlink", "/lib/libc.so.6", "/stubs/libcuda.so.1")
		wantAdvice(t, p, files, api.WarnDriverShadowed, `"/stubs/libcuda.so.1"`)

		files.SetEnvironment(p.ref.ID, []string{"NVIDIA_DRIVER_CAPABILITIES=compute,video"})
		wantAdvice(t, p, files, api.WarnMissingCapability, "video libraries, which the node's settings do not allow")

		files.SetEnvironment(p.ref.ID, nil)
		must(t, os.WriteFile(p.init.Path(loader.CacheFile), []byte("garbage"), 0o644))
		wantAdvice(t, p, files, api.WarnLoaderCache, "TRITON_LIBCUDA_PATH")

		off := p.Files(func() (driverfiles.Set, error) { return driverfiles.Set{}, nil })
		p.init.Do("name", "py\x1bthon")
		must(t, os.WriteFile(p.init.Path("/libcudart.so.12"), []byte("library"), 0o644))
		p.init.Do("map", "/libcudart.so.12")
		wantAdvice(t, p, off, api.WarnRestartCUDA, `py\x1bthon (PID`)
		must(t, off.Remove(p.ref)())
		if _, err := os.Lstat(p.init.Path("/.gpuhotplug")); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("the files were not removed after injection was turned off: %v", err)
		}
	})
}

func TestAContainerThatHasEndedHasNoFiles(t *testing.T) {
	withFiles(t, func(t *testing.T, p pod, files *Files) {
		p.init.End(syscall.SIGKILL)
		_, err := files.Inject(p.ref)
		testenv.WantError(t, err, ErrEnded, "")
		must(t, files.Remove(p.ref)())
	})
}

func TestAContainerThatEndsDuringInjectionIsNotReportedAsUnsupported(t *testing.T) {
	withFiles(t, func(t *testing.T, p pod, _ *Files) {
		ending := p.Files(func() (driverfiles.Set, error) {
			p.init.End(syscall.SIGKILL)
			return driverfiles.Set{Version: "580.1", Files: []driverfiles.File{{Source: "/nonexistent", Names: []string{"libcuda.so.1"}}}}, nil
		})
		_, err := ending.Inject(p.ref)
		testenv.WantError(t, err, ErrEnded, "")
	})
}

func TestAHungMountFailsTheInjectionAndNothingElse(t *testing.T) {
	withFiles(t, func(t *testing.T, p pod, files *Files) {
		fuse, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
		if err != nil {
			testenv.Skip(t, "needs /dev/fuse: %v", err)
		}
		hangUp := sync.OnceFunc(func() { must(t, unix.Close(fuse)) })
		defer hangUp()
		namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", p.init.PID))
		must(t, err)
		defer namespace.Close()
		must(t, os.Mkdir(p.init.Path("/etc"), 0o755))
		must(t, linux.InMountNamespace(namespace, func() error {
			return unix.Mount("mute", "/etc", "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", fuse))
		}))

		_, err = files.Inject(p.ref)
		testenv.WantError(t, err, api.ErrUnavailable, "hung mount")
		p.grantAndRevoke(t)

		hangUp()
		testenv.Eventually(t, "the call has returned", func() bool { return files.Remove(p.ref)() == nil })
		if changed, err := files.Inject(p.ref); !changed || err != nil {
			t.Errorf("got %v, %v once the mount has failed", changed, err)
		}
	})
}

func TestPrefetchedFilesAreInjectedAndRemovedInOrder(t *testing.T) {
	withFiles(t, func(t *testing.T, p pod, files *Files) {
		has := func() bool {
			_, err := os.Lstat(p.init.Path("/lib/libcuda.so.1"))
			return err == nil
		}
		for range 50 {
			files.StartInject(p.ref)
			_, err := files.Inject(p.ref)
			if advice := files.Advice(p.ref, nil); err != nil || !has() || len(advice) > 0 {
				t.Fatalf("got %v and %v; the library is there: %v", err, advice, has())
			}
			must(t, files.Remove(p.ref)())

			files.StartInject(p.ref)
			must(t, files.Remove(p.ref)())
			if has() {
				t.Fatal("the files were injected after they had been removed")
			}
		}
	})
}

func TestAnInjectionThatHasJustStartedIsNotRepeated(t *testing.T) {
	withFiles(t, func(t *testing.T, p pod, files *Files) {
		started := time.Now()
		files.StartInject(p.ref)
		files.StartInject(p.ref)
		changed, err := files.Inject(p.ref)
		files.Advice(p.ref, nil)
		// A second injection would find nothing to change. On a machine that stalls, it is right to make one.
		if err != nil || !changed && time.Since(started) < async.PrefetchMaxAge {
			t.Errorf("Inject = %v, %v", changed, err)
		}
	})
}

func TestRemoveAndDenyDoNotWaitForASlowInjection(t *testing.T) {
	withFiles(t, func(t *testing.T, p pod, files *Files) {
		proceed := make(chan struct{})
		slow := p.Files(func() (driverfiles.Set, error) {
			<-proceed
			return files.find()
		})
		slow.StartInject(p.ref)
		wait := slow.Remove(p.ref)
		p.grantAndRevoke(t)
		close(proceed)
		must(t, wait())

		// The result of the first injection is out of date, and must not be used.
		if changed, err := slow.Inject(p.ref); !changed || err != nil {
			t.Errorf("Inject = %v, %v", changed, err)
		}
		_, err := os.Lstat(p.init.Path("/lib/libcuda.so.1"))
		must(t, err)
	})
}
