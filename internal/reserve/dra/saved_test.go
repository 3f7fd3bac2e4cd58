package dra

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"

	resourcev1 "k8s.io/api/resource/v1"
)

func TestUUIDsAreRememberedUntilAReboot(t *testing.T) {
	file := filepath.Join(t.TempDir(), "devices.json")
	synctest.Test(t, func(t *testing.T) {
		first := NewNode(nil, "")
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		go first.SaveUUIDs(ctx, file, "boot", slog.New(slog.DiscardHandler))
		synctest.Wait()
		if _, err := os.Stat(file); err == nil {
			t.Error("a node without DRA has the file")
		}
		for _, devices := range [][]resourcev1.Device{{gpu("0")}, {gpu("1")}, nil} {
			first.slices.collection().Listed([]resourcev1.ResourceSlice{slice("p", 1, devices...)})
			synctest.Wait()
		}
	})
	afterStart := func(bootID string, published ...resourcev1.Device) (uuids string) {
		node, server := newNode(t)
		if server.put("resourceslices", forbidden); published != nil {
			server.publish(slice("p", 1, published...))
		}
		node.LoadUUIDs(file, bootID)
		for _, name := range []string{"gpu-0", "gpu-1"} {
			uuid, _ := node.UUID(t.Context(), name)
			uuids += uuid
		}
		return uuids
	}
	if got := afterStart("boot"); got != "GPU-0GPU-1" {
		t.Errorf("after a restart: got %q", got)
	}
	if got := afterStart("boot", published("gpu-0", "type", "gpu", "uuid", "GPU-new")); got != "GPU-newGPU-1" {
		t.Errorf("with a slice that differs: got %q", got)
	}
	if got := afterStart("another boot"); got != "" {
		t.Errorf("after a reboot: got %q", got)
	}
	for content, want := range map[string]string{
		`{"bootID":"boot","uuids":{"gpu-0":"GPU-released"}}`: "GPU-released", // every later release must read this
		`{"bootID":"boot","uuids":{"gpu-0":"GPU-cut`:         "",
	} {
		must(t, os.WriteFile(file, []byte(content), 0o600))
		if got := afterStart("boot"); got != want {
			t.Errorf("%s: got %q", content, got)
		}
	}
}
