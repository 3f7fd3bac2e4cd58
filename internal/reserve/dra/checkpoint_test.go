package dra

import (
	"context"
	"log/slog"
	"os"
	"strings"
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
	node.startWatching()
	watching.Go(func() { node.WatchCheckpoints(ctx, slog.New(slog.DiscardHandler)) })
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

func TestADirectoryThatCannotBeWatchedIsLogged(t *testing.T) {
	node := NewNode(nil, t.TempDir()+"/missing")
	node.startWatching()
	var logged strings.Builder
	node.WatchCheckpoints(t.Context(), slog.New(slog.NewTextHandler(&logged, nil)))
	if got := logged.String(); !strings.Contains(got, "/missing") || !strings.Contains(got, "no such file") {
		t.Errorf("the log lacks the directory or the cause: %q", got)
	}
}
