package chargeback

import (
	"bytes"
	"context"
	"encoding/json"
	"log/slog"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// collector is a log store that outlives the node.
type collector struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (c *collector) Write(line []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.text.Write(line)
}

func (c *collector) String() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.text.String()
}

// start runs a recorder that logs to the collector, until stop is called.
func (c *collector) start(t *testing.T, dir string) (_ *Recorder, stop func()) {
	rec := Open(dir, slog.New(slog.NewTextHandler(c, nil)))
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { rec.Run(ctx) })
	return rec, func() { cancel(); running.Wait() }
}

// wantMinutes runs the manual's command on a log.
func wantMinutes(t *testing.T, log string, want map[string]int) {
	t.Helper()
	if _, err := exec.LookPath("jq"); err != nil {
		testenv.Skip(t, "needs jq: run test/node/install, which installs it")
	}
	cmd := exec.Command("sh", "-ec", testnode.ShellBlocks(t, "docs/cost.md", "## GPU-hours by team")[0])
	cmd.Dir = t.TempDir()
	testenv.Must(t, os.WriteFile(filepath.Join(cmd.Dir, "gpuhotplugd.log"), []byte(log), 0o600))
	out, err := cmd.CombinedOutput()
	var teams []struct {
		Team  string
		Hours float64
	}
	if err != nil || json.Unmarshal(out, &teams) != nil {
		t.Fatalf("%v: %s", err, out)
	}
	got := map[string]int{}
	for _, team := range teams {
		got[team.Team] = int(team.Hours*60 + .5)
	}
	if !maps.Equal(got, want) {
		t.Errorf("got the minutes %v, want %v, from\n%s", got, want, log)
	}
}

func TestTheLogHasTheUseHoweverTheNodeEnds(t *testing.T) {
	var vanished, shutDown, cameBack string
	synctest.Test(t, func(t *testing.T) {
		var store collector
		dir := t.TempDir()
		rec, stop := store.start(t, dir)
		ended, stays, unlabelled := ofTeam("speech", attached("a")), ofTeam("vision", attached("b")), attached("c")
		rec.Update([]api.Attachment{ended, stays, unlabelled, {ID: "not-yet", State: api.StateReserving}})
		time.Sleep(7 * time.Minute)
		rec.Update(append(in(api.StateReleasing, "pod-ended", ended), stays, unlabelled))
		time.Sleep(7 * time.Minute)
		vanished = store.String()
		stop()
		shutDown = store.String()
		wantRecords(t, dir, "a 7m0s pod-ended")

		time.Sleep(time.Hour)
		rec, stop = store.start(t, dir)
		rec.Update(append(in(api.StateRevoking, reasonRebooted, stays), in(api.StateReleasing, reasonRebooted, unlabelled)...))
		time.Sleep(time.Hour)
		stop()
		cameBack = store.String()
	})
	wantMinutes(t, vanished, map[string]int{"speech": 7, "vision": 10, "": 10})
	wantMinutes(t, shutDown, map[string]int{"speech": 7, "vision": 14, "": 14})
	wantMinutes(t, cameBack+shutDown, map[string]int{"speech": 7, "vision": 14, "": 14})
	if n := strings.Count(shutDown, "msg=chargeback"); n != 1 {
		t.Errorf("%d lines look like final records in\n%s", n, shutDown)
	}
}

func TestAFinalRecordReplacesALongerInterimOne(t *testing.T) {
	var store collector
	synctest.Test(t, func(t *testing.T) {
		rec, stop := store.start(t, t.TempDir())
		source := ofTeam("speech", reserved("a", "alice"))
		rec.Update([]api.Attachment{source})
		time.Sleep(4 * time.Minute)
		destination := ofTeam("vision", reserved("b", "bob"))
		time.Sleep(2 * time.Minute) // The disk is slow to record the move.
		rec.Update(afterMove(source, destination))
		stop()
	})
	wantMinutes(t, store.String(), map[string]int{"speech": 4, "vision": 2})
}

func TestAnInterimRecordOfARebuiltAttachmentLeavesOutWhatIsBilled(t *testing.T) {
	var store collector
	synctest.Test(t, func(t *testing.T) {
		rec, stop := store.start(t, t.TempDir())
		a := ofTeam("vision", reserved("a", "alice"))
		rec.Update([]api.Attachment{a})
		time.Sleep(7 * time.Minute)
		rec.Update([]api.Attachment{rebuilt("again", a, a)})
		time.Sleep(7 * time.Minute)
		stop()
	})
	wantMinutes(t, store.String(), map[string]int{"vision": 14})
}
