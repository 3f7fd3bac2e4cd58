package dra

import (
	"context"
	"os"
	"sync"
	"testing"
	"time"
)

func TestReplacingACheckpointIsAnnounced(t *testing.T) {
	dir := t.TempDir()
	node := NewNode(nil, dir)
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer stop()
	watching.Go(func() { node.watchCheckpoints(ctx) })
	for announced := node.Checkpointed(); ; { // until the watch has started
		must(t, os.WriteFile(dir+"/.123", nil, 0o600))
		must(t, os.Rename(dir+"/.123", dir+"/dra_manager_state"))
		select {
		case <-announced:
			return
		case <-ctx.Done():
			t.Fatal("nothing was announced")
		case <-time.After(10 * time.Millisecond):
		}
	}
}
