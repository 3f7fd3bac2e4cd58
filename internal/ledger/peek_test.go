package ledger

import (
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestPeekingWorksBesideADaemonAndWritesNothing(t *testing.T) {
	text := read(t, "testdata/v1.json")
	dir := folderWith(t, text)
	daemon, peeked := open(t, dir), Peek(dir)
	if diff := cmp.Diff(daemon.View(), peeked.View()); diff != "" {
		t.Error(diff)
	}
	peeked.Note(func(s *State) { s.Attachments = nil })
	if peeked.Update(func(*State) {}) == nil {
		t.Error("an update claims to be on disk")
	}
	wantOnlyFile(t, dir, FileName, text)
}

func TestPeekingLeavesABadLedgerWhereItIs(t *testing.T) {
	dir := folderWith(t, []byte("{"))
	if state := Peek(dir).View(); !state.Rebuilding {
		t.Errorf("got %+v", state)
	}
	wantOnlyFile(t, dir, FileName, []byte("{"))
}
