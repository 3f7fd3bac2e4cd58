package api_test

import (
	"go/build"
	"strings"
	"testing"
)

// An agent that imports the package must not get Kubernetes, gRPC or a C compiler with it.
func TestImportsOnlyTheStandardLibrary(t *testing.T) {
	everyFile := build.Default
	everyFile.UseAllFiles, everyFile.CgoEnabled = true, true
	pkg, err := everyFile.ImportDir(".", 0)
	if err != nil || len(pkg.Imports) == 0 {
		t.Fatalf("found the imports %q, %v", pkg.Imports, err)
	}
	for _, path := range pkg.Imports {
		if first, _, _ := strings.Cut(path, "/"); strings.Contains(first, ".") || path == "C" || path == "plugin" {
			t.Errorf("%s imports %s", pkg.ImportPos[path][0].Filename, path)
		}
	}
}
