package rootfs

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/internal/driverfiles"
)

// Supply makes sure that the container has the files, and reports whether any was missing. It replaces no file of the
// container's, and leaves one alone that has the matching driver. It starts no change once ctx has ended.
func (r *Root) Supply(ctx context.Context, set driverfiles.Set) (changed bool, err error) {
	if present := r.readIndex(); present != nil && present.covers(set) {
		wanted := r.offVolumes(present)
		if !r.lacksLinks(wanted) {
			return false, nil
		}
		return true, r.change(ctx, wanted.link)
	} else if present != nil {
		if err := r.Withdraw(ctx); err != nil {
			return true, err
		}
	}
	contents, err := r.plan(set)
	if contents == nil {
		return false, err
	}
	wanted := r.offVolumes(contents)
	return true, r.change(ctx, func(layer *os.File) error {
		if err := r.mountStore(layer, set, contents); err != nil {
			return err
		}
		return wanted.link(layer)
	})
}

// Withdraw removes the store and the links to it. A process keeps the files that it has loaded.
func (r *Root) Withdraw(ctx context.Context) error {
	present := r.readIndex()
	if present == nil {
		if slices.ContainsFunc(r.mounts, isStore) {
			return errors.New(store + " was moved or covered")
		}
		if !r.hasBareMountPoint() {
			return nil
		}
		present = &index{}
	}
	err := r.change(ctx, func(layer *os.File) error { return errors.Join(present.unlink(layer), removeStore(layer)) })
	return errors.Join(err, r.readMounts())
}

func (r *Root) change(ctx context.Context, work func(layer *os.File) error) error {
	return r.inLayer(func(layer *os.File) error {
		// After a stall the caller has moved on, and may have undone this work already.
		if err := ctx.Err(); err != nil {
			return err
		}
		return work(layer)
	})
}

// plan returns what a new store is to hold, or nil if the container needs none.
func (r *Root) plan(set driverfiles.Set) (*index, error) {
	libraries, err := r.libraryFolder()
	if err != nil {
		return nil, err
	}
	if _, matches := r.lookUp("libcuda", set.Version); matches {
		return nil, nil
	}
	if r.onVolume(libraries) {
		return nil, Obstacle(fmt.Sprintf("its %.200q is a volume, which is not ours to change: put the driver's libraries there yourself", libraries))
	}
	if err := r.checkOwn(); err != nil {
		return nil, err
	}
	if err := r.checkPlace(); err != nil {
		return nil, err
	}
	folders := map[driverfiles.Kind]string{driverfiles.Library: libraries, driverfiles.Tool: r.toolFolder()}
	contents := &index{Version: set.Version, Links: map[string]string{}}
	for _, file := range set.Files {
		for _, name := range file.Names {
			contents.Links[path.Join(folders[file.Kind], name)] = nameInStore(file)
		}
	}
	return contents, nil
}

// covers lets a store have more than the host: during an upgrade, the host loses the loaded version's files one by one.
func (x *index) covers(set driverfiles.Set) bool {
	names := slices.Collect(maps.Values(x.Links))
	return x.Version == set.Version &&
		!slices.ContainsFunc(set.Files, func(f driverfiles.File) bool { return !slices.Contains(names, nameInStore(f)) })
}

// Shadows returns the container's own files that a new process gets in place of the driver's.
// It fails with an [Obstacle] for a container that Supply has passed over.
func (r *Root) Shadows(set driverfiles.Set) (files []string, err error) {
	present := r.readIndex()
	if present == nil {
		_, err := r.plan(set)
		return nil, err
	}
	for _, library := range []string{"libcuda", "libnvidia-ml"} {
		file, matches := r.lookUp(library, set.Version)
		for name := range present.Links {
			if file == "" && path.Base(name) == library+".so.1" {
				file = name // a link that leads nowhere has taken the name
			}
		}
		if file != "" && !matches {
			files = append(files, file)
		}
	}
	return files, nil
}
