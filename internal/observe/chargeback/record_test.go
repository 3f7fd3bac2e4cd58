package chargeback

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func ofTeam(team string, a api.Attachment) api.Attachment {
	a.Labels = api.NewLabels(map[string]string{"team": team})
	return a
}

// The sample has a record from before slavePod was added, and one from before labels were.
func TestReleasedRecordsAreReadAndKeptBesideRecordsWithLabels(t *testing.T) {
	released, err := os.ReadFile("testdata/released.jsonl")
	testenv.Must(t, err)
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		file := filepath.Join(dir, firstMonth)
		testenv.Must(t, os.WriteFile(file, released, 0o600))
		list := []api.Attachment{attached("oldest"), attached("older"), attached("new")}
		time.Sleep(time.Hour)
		for _, a := range list {
			open(dir).Update(in(api.StateReleasing, "expired", ofTeam("vision", a)))
		}
		wantRecords(t, dir, "oldest 4m0s reclaimed", "older 4m0s detached", "new 1h0m0s expired")
		text, err := os.ReadFile(file)
		if added, kept := strings.CutPrefix(string(text), string(released)); !kept || !strings.HasSuffix(added, `,"labels":{"team":"vision"}}`+"\n") {
			t.Errorf("got %s, %v", text, err)
		}
	})
}
