package devnode

import (
	"strings"
	"testing"
)

// FuzzParseMount checks that the paths which a tenant chooses cannot change how the rest of a line reads.
func FuzzParseMount(f *testing.F) {
	f.Add("/", "/dev", "tmpfs")
	f.Add("-", "/a - tmpfs", "")
	f.Add("/a\u00a0/dev", "/b\r", "- ext4")
	escape := strings.NewReplacer(" ", `\040`, "\t", `\011`, "\n", `\012`, `\`, `\134`).Replace
	f.Fuzz(func(t *testing.T, root, point, source string) {
		line := "30 28 0:27 " + escape(root) + " " + escape(point) + " rw shared:1 - fuse " + escape(source) + " rw\n"
		if got, ok := parseMount(line, "0:27"); !ok || got != (mount{escape(point), "fuse"}) {
			t.Fatalf("%q reads as %v, %v", line, got, ok)
		}
		if _, ok := parseMount(line, "0:2"); ok {
			t.Fatalf("%q is taken for another filesystem's", line)
		}
	})
}
