package container

import (
	"context"
	"errors"
	"io/fs"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/container/rootfs"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/driverfiles"
)

// These operations time out separately, so that a file which hangs when it is read does not block injection and removal.
const (
	changeFiles = "change the files"
	readFiles   = "read the files"
)

// Files injects the libraries and tools of the host's driver into containers, and removes them again.
// It is safe for concurrent use. Calls for one container take effect in the order in which they were made.
type Files struct {
	host  *Host
	find  func() (driverfiles.Set, error)
	queue queue
	// command and wrapper are the host's paths of the files that only containers with on-demand GPUs get.
	command, wrapper string

	// prefetchMu makes enqueueing a change and replacing the prefetched results one step. Otherwise the result of an
	// injection could be stored after a removal that was enqueued later had discarded the results.
	prefetchMu sync.Mutex
	// injections and inspections hold what StartInject has prefetched, by container ID.
	injections  async.Prefetch[bool]
	inspections async.Prefetch[inspection]

	// environments maps the ID of each container that is starting to a *[]string.
	environments sync.Map
}

// Files returns a Files that injects the set that find returns. An empty set turns injection off.
func (h *Host) Files(find func() (driverfiles.Set, error)) *Files { return &Files{host: h, find: find} }

// WithOnDemand makes f also inject gpu and our libcuda.so.1, from these paths on the host, into containers with on-demand GPUs.
// The files need not exist yet. It must be called before any other method, and returns f.
func (f *Files) WithOnDemand(command, wrapper string) *Files {
	f.command, f.wrapper = command, wrapper
	return f
}

// SetEnvironment records the environment of a container that is about to start. Until the container starts, its main process is
// the OCI runtime, whose environment differs from the workload's.
func (f *Files) SetEnvironment(containerID string, env []string) {
	f.environments.Store(containerID, &env)
	time.AfterFunc(time.Minute, func() { f.environments.CompareAndDelete(containerID, &env) })
}

// Inject makes sure that the container has the driver files, and reports whether any was missing.
// It is not an error if the host has no files or the container cannot use them. [Files.Advice] reports those cases.
func (f *Files) Inject(ref Ref) (changed bool, err error) {
	return f.injections.Take(ref.ID, func() (bool, error) { return f.inject(ref, f.queue.enqueue(ref)) })
}

// StartInject starts the work of Inject and Advice in the background, unless it has just done so. Calls that follow soon use its results.
func (f *Files) StartInject(ref Ref) {
	f.prefetchMu.Lock()
	defer f.prefetchMu.Unlock()
	if f.injections.IsFresh(ref.ID) {
		return
	}
	first, second := f.queue.enqueue(ref), f.queue.enqueue(ref)
	f.injections.Start(ref.ID, func() (bool, error) { return f.inject(ref, first) })
	f.inspections.Start(ref.ID, func() (inspection, error) { return f.inspect(ref, second) })
}

func (f *Files) inject(ref Ref, run ticket) (changed bool, err error) {
	run(func() { changed, err = inRoot(f, ref, changeFiles, f.injectInto) })
	return changed, err
}

func (f *Files) injectInto(ctx context.Context, root *rootfs.Root) (bool, error) {
	set, _ := f.find() // if the host's files cannot be found, the container keeps what it has
	if len(set.Files) == 0 {
		return false, nil
	}
	changed, err := root.Inject(ctx, set.For(capabilities(root)))
	if _, skipped := errors.AsType[rootfs.Obstacle](err); skipped {
		return false, nil
	} else if err != nil {
		err = api.Errorf(api.ErrUnsupported, "give the container the driver's files: %w: retry once its root filesystem has free space and nothing else is changing it, "+
			"or set driver_files = \"none\"", err)
	}
	return changed, err
}

// Remove starts to remove what Inject has added, even if injection has been turned off since. It does not block.
// The removal succeeds if the container has ended. A container with on-demand GPUs keeps its files.
func (f *Files) Remove(ref Ref) (wait func() error) {
	f.prefetchMu.Lock()
	defer f.prefetchMu.Unlock()
	f.injections.Discard(ref.ID)
	f.inspections.Discard(ref.ID)
	run, result := f.queue.enqueue(ref), make(chan error, 1)
	go run(func() { result <- f.remove(ref) })
	return sync.OnceValue(func() error { return <-result })
}

func (f *Files) remove(ref Ref) error {
	_, err := inRoot(f, ref, changeFiles, func(ctx context.Context, root *rootfs.Root) (struct{}, error) {
		return struct{}{}, root.Remove(ctx)
	})
	return ignoreEnded(err)
}

// capabilities returns the groups of driver files that the container asks for, in the variable that NVIDIA's container toolkit reads.
func capabilities(root *rootfs.Root) string {
	value, _ := root.Getenv("NVIDIA_DRIVER_CAPABILITIES")
	return value
}

func inRoot[T any](f *Files, ref Ref, operation string, work func(context.Context, *rootfs.Root) (T, error)) (T, error) {
	return withTimeout(f.host, ref, operation, callTimeout, func(ctx context.Context) (zero T, _ error) {
		init, err := f.host.openInit(ref)
		if err != nil {
			return zero, err
		}
		defer init.Close()
		root, err := rootfs.Open(ref.PID)
		if err == nil {
			defer root.Close()
		}
		// A PID is not reused while its process lives. So if the process is still alive, we have opened the container's root.
		// A process loses its namespaces shortly before it counts as exited, which shows as ENOENT or ESRCH.
		if exited(init.Fd()) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) {
			return zero, ErrEnded
		}
		if err = errors.Join(err, ctx.Err()); err != nil {
			return zero, err
		}
		if env, ok := f.environments.Load(ref.ID); ok {
			root.SetEnvironment(*env.(*[]string))
		}
		root.SetOnDemand(f.command, f.wrapper)
		value, err := work(ctx, root)
		if err != nil && exited(init.Fd()) { // the runtime removed the container's writable layer during the work
			return zero, ErrEnded
		}
		return value, err
	})
}
