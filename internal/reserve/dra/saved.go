package dra

import (
	"context"
	"encoding/json"
	"log/slog"
	"maps"
	"os"

	"github.com/gpuhotplug/gpuhotplug/internal/linux"
)

// The kubelet lists a claim's devices by name, and only a ResourceSlice has their UUIDs. This file keeps those on disk, for a daemon
// that starts while the slice is missing or the API server is down. The file is only a cache.

// uuidFile is the file's content. It has the boot ID, because after a reboot a name can mean another GPU.
type uuidFile struct {
	BootID string            `json:"bootID"`
	UUIDs  map[string]string `json:"uuids"`
}

// LoadUUIDs reads what [Node.SaveUUIDs] has written during this boot, if anything. It must be called before the node is used.
func (n *Node) LoadUUIDs(file, bootID string) {
	var saved uuidFile
	if text, err := os.ReadFile(file); err == nil && json.Unmarshal(text, &saved) == nil && saved.BootID == bootID {
		n.savedUUIDs = saved.UUIDs
	}
}

// SaveUUIDs keeps the file up to date until ctx ends. It writes nothing on a node that has never had a ResourceSlice.
func (n *Node) SaveUUIDs(ctx context.Context, file, bootID string, log *slog.Logger) {
	var saved map[string]string
	for n.slices.changed.Until(ctx, func() bool { return !maps.Equal(saved, n.slices.allUUIDs()) }) == nil {
		saved = n.slices.allUUIDs()
		text, _ := json.Marshal(uuidFile{BootID: bootID, UUIDs: saved}) // strings cannot fail to encode
		if err := linux.ReplaceFile(file, text, 0o600); err != nil {
			_ = os.Remove(file) // the old file is out of date, and the warning also covers a failure to remove it
			log.Warn("cannot save the DRA devices' UUIDs, so the daemon's next start will need a ResourceSlice", "error", err)
		}
	}
}
