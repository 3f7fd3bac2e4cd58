package testenv

import (
	"os"
	"slices"
	"strings"
	"testing"
)

const (
	releasedFile  = "testdata/released.txt"
	recordCommand = "RECORD_RELEASED=1 go test -run '^TestReleased$' ./api ./internal/cli ./internal/config ./internal/kubectlgpu ./internal/selfservice ./internal/server"
)

// Released compares facts about a public interface, one on each line, with the facts that the package has
// released. A released fact must stay true, and a new fact must be recorded. Recording never removes a fact.
func Released(t testing.TB, facts []string) {
	t.Helper()
	text, err := os.ReadFile(releasedFile)
	Must(t, err)
	released := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	if broken := without(released, facts); len(broken) > 0 {
		t.Fatalf("these parts of the interface were released, and have been removed or changed, which breaks their users:\n\t%s",
			strings.Join(broken, "\n\t"))
	}
	switch added := without(facts, released); {
	case len(added) == 0:
	case os.Getenv("RECORD_RELEASED") != "":
		all := slices.Compact(slices.Sorted(slices.Values(facts)))
		Must(t, os.WriteFile(releasedFile, []byte(strings.Join(all, "\n")+"\n"), 0o644))
	default:
		t.Errorf("these parts of the interface are new:\n\t%s\nIf they can be supported permanently, record them:\n\t%s", strings.Join(added, "\n\t"), recordCommand)
	}
}

func without(list, others []string) []string {
	return slices.DeleteFunc(slices.Clone(list), func(fact string) bool { return slices.Contains(others, fact) })
}
