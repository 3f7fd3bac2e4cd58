package rootfs

import (
	"cmp"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/internal/loader"
)

const (
	cacheLimit = 8 << 20
	// folderLimit is how much of PATH and LD_LIBRARY_PATH is looked at.
	folderLimit = 64
)

// libraryFolder returns a folder that the container's loader searches even without a cache: that of its libc.
func (r *Root) libraryFolder() (string, error) {
	arch := loader.Native()
	// Alpine's libc6-compat and gcompat go by glibc's names, but load with musl.
	isGlibc := func(real string) bool {
		return real != "" && !strings.Contains(path.Base(real), "musl") && !strings.Contains(path.Base(real), "gcompat")
	}
	if interpreter, _ := r.find(arch.Interpreter); isGlibc(interpreter) {
		for _, folder := range arch.SystemFolders() {
			if libc, _ := r.find(folder + "/libc.so.6"); !isGlibc(libc) {
				continue
			}
			if real, _ := r.find(folder); real != "" {
				return real, nil
			}
		}
	}
	if musl, _ := r.find("/lib/ld-musl-" + arch.Name + ".so.1"); musl != "" {
		return "", Obstacle("its image is built on musl, and NVIDIA's libraries need glibc: use an image such as Debian, Ubuntu or UBI")
	}
	return "", Obstacle("its image has no glibc loader, which NVIDIA's libraries need: use an image such as Debian, Ubuntu or UBI")
}

// toolFolder returns a folder on the PATH, the usual ones first. If none exists, the first is to be made.
func (r *Root) toolFolder() string {
	onPath := r.foldersIn("PATH", ":")
	usual := slices.DeleteFunc([]string{"/usr/bin", "/bin"}, func(folder string) bool { return !slices.Contains(onPath, folder) })
	var missing string
	for _, folder := range slices.Concat(usual, onPath) {
		real, stat := r.find(folder)
		if stat.Mode&unix.S_IFMT == unix.S_IFDIR && !r.onVolume(real) {
			return real
		} else if real == "" && missing == "" && !r.leadsToVolume(folder) {
			missing = folder
		}
	}
	return cmp.Or(missing, "/usr/bin")
}

// foldersIn leaves out what depends on a process's working folder.
func (r *Root) foldersIn(variable, separators string) (folders []string) {
	value, _ := r.Getenv(variable)
	for folder := range strings.FieldsFuncSeq(value, func(c rune) bool { return strings.ContainsRune(separators, c) }) {
		if path.IsAbs(folder) && len(folder) < unix.NAME_MAX && len(folders) < folderLimit {
			folders = append(folders, path.Clean(folder))
		}
	}
	return folders
}

// lookUp returns the file that a new process gets for a library, or "", and whether it is of the given version.
// An image that was saved from a container with GPUs has empty files by the right names.
func (r *Root) lookUp(library, version string) (file string, matches bool) {
	soname, arch := library+".so.1", loader.Native()
	var candidates []string
	for _, folder := range r.foldersIn("LD_LIBRARY_PATH", ":;") {
		candidates = append(candidates, path.Join(folder, soname))
	}
	if cached := arch.Cached(r.read(loader.CacheFile, cacheLimit), soname); cached != "" {
		candidates = append(candidates, cached)
	}
	for _, folder := range arch.SystemFolders() {
		// The folders of other distributions are not searched, and RHEL's /usr/lib is for 32 bits.
		if libc, _ := r.find(folder + "/libc.so.6"); libc != "" {
			candidates = append(candidates, path.Join(folder, soname), path.Join("/usr", folder, soname))
			break
		}
	}
	for _, candidate := range candidates {
		if real, stat := r.find(candidate); real != "" {
			return candidate, path.Base(real) == library+".so."+version && stat.Size > 0
		}
	}
	return "", false
}

// GPUs counts the GPUs that have a node in the container's /dev, its own included.
func (r *Root) GPUs() (count int) {
	dev, err := openAt(r.dir, "dev", unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return 0
	}
	defer dev.Close()
	names, _ := dev.Readdirnames(4096)
	for _, name := range names {
		if minor, ok := strings.CutPrefix(name, "nvidia"); ok && minor != "" && strings.Trim(minor, "0123456789") == "" {
			count++
		}
	}
	return count
}
