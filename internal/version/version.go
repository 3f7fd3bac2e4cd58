// Package version says which release a binary is.
package version

import "runtime/debug"

// version is set by the linker:
//
//	-X github.com/gpuhotplug/gpuhotplug/internal/version.version=1.2.3
var version string

// String returns the version given to the linker, else the module's, else "devel".
func String() string {
	info, _ := debug.ReadBuildInfo()
	return choose(version, info)
}

func choose(linked string, info *debug.BuildInfo) string {
	switch {
	case linked != "":
		return linked
	case info != nil && info.Main.Version != "" && info.Main.Version != "(devel)":
		return info.Main.Version
	default:
		return "devel"
	}
}
