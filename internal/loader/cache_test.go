package loader

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// cacheOf has the machine's ldconfig index one library in /opt.
func cacheOf(t testing.TB, format string) []byte {
	testenv.NeedRoot(t)
	root := t.TempDir()
	script := `mkdir etc opt; gcc -shared -xc /dev/null -Wl,-soname,libcuda.so.1 -o opt/libcuda.so.580.1; /sbin/ldconfig -r . -c "$0" /opt`
	cmd := exec.Command("sh", "-ec", script, format)
	cmd.Dir = root
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	cache, err := os.ReadFile(filepath.Join(root, CacheFile))
	testenv.Must(t, err)
	return cache
}

func TestCachedReadsWhatLdconfigWrites(t *testing.T) {
	const want = "/opt/libcuda.so.1"
	for _, format := range []string{"new", "compat"} {
		cache := cacheOf(t, format)
		if got := Native().Cached(cache, "libcuda.so.1"); got != want {
			t.Errorf("%s: got %q, want %q", format, got, want)
		}
		if got := Native().Cached(cache, "libcuda.so") + (Arch{cacheFlags: 3}).Cached(cache, "libcuda.so.1"); got != "" {
			t.Errorf("%s: got %q for another name or architecture", format, got)
		}
		for length := range cache {
			if got := Native().Cached(cache[:length], "libcuda.so.1"); got != "" && got != want {
				t.Errorf("%s, cut to %d bytes: got %q", format, length, got)
			}
		}
	}
}

func FuzzCached(f *testing.F) {
	const zeros = "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	f.Add([]byte(oldMagic + "\x00\xff\xff\xff\xff"))
	f.Add([]byte(magic + "\xff\xff\xff\xff" + zeros + zeros + "\x03\x03\x00\x00\x48\x00\x00\x00\xff\xff\xff\xff" + zeros + "l\x00"))
	f.Fuzz(func(t *testing.T, cache []byte) {
		if got := Native().Cached(cache, "l"); len(got) >= maxPath {
			t.Errorf("got a path of %d bytes", len(got))
		}
	})
}
