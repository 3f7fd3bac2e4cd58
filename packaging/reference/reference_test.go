package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestReferenceIsUpToDate(t *testing.T) {
	t.Setenv("GPUHOTPLUG_SOCKET", "/not/the/default")
	page, err := os.ReadFile("../../docs/cli.md")
	testenv.Must(t, err)
	if diff := cmp.Diff(string(page), string(markdown(commands()))); diff != "" {
		t.Errorf("docs/cli.md is stale: run `make docs`\n%s", diff)
	}
}

func TestHelpStaysTextInMarkdown(t *testing.T) {
	cmd := &cobra.Command{Long: "A well-kept <b> * with -n, --dry-run and `-o json`.\n\nFiles:\nThese:\n  /a  one\n  /b  two"}
	want := "A well-kept \\<b> \\* with `-n`, `--dry-run` and `-o json`.\n\n## Files\n\nThese:\n\n```\n/a  one\n/b  two\n```"
	if diff := cmp.Diff(want, description(cmd, "##")); diff != "" {
		t.Error(diff)
	}
}

func TestShareHasPagesAndScripts(t *testing.T) {
	t.Setenv("SOURCE_DATE_EPOCH", "86400")
	dir := t.TempDir()
	testenv.Must(t, share(dir))
	for name, want := range map[string]string{
		"gpuhotplugctl.1":        "gpuhotplugctl-detach",
		"gpuhotplugctl-attach.1": "--gpu GPU",
		"gpuhotplugctl-detach.1": "1970-01-02",
		"gpuhotplugd.8":          "--check-config",
		"completion.bash":        "__start_gpuhotplugctl",
		"completion.zsh":         "#compdef gpuhotplugctl",
		"completion.fish":        "complete -c gpuhotplugctl",
	} {
		text, err := os.ReadFile(filepath.Join(dir, name))
		testenv.Must(t, err)
		if !strings.Contains(string(text), want) {
			t.Errorf("%s lacks %q", name, want)
		}
	}
}
