package linux

import "os"

// ReplaceFile writes a temporary file and renames it to path, so that no reader sees a partial file. The umask does not apply to mode.
// It does not call fsync, so it suits only files that may be lost in a crash of the node.
// The temporary name is fixed, so crashes cannot accumulate files, and calls for one path must not overlap.
func ReplaceFile(path string, data []byte, mode os.FileMode) error {
	next := path + ".next"
	if err := os.WriteFile(next, data, mode); err != nil {
		return err
	}
	if err := os.Chmod(next, mode); err != nil {
		return err
	}
	return os.Rename(next, path)
}
