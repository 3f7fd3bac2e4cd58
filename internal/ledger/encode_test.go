package ledger

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestTheEncoderWritesWhatTheLibraryWould(t *testing.T) {
	start := sampleState(t)
	rapid.Check(t, func(t *rapid.T) {
		var e encoder
		s := start.clone()
		pick := func(t *rapid.T) int {
			if len(s.Receipts) == 0 {
				t.Skip()
			}
			return rapid.IntRange(0, len(s.Receipts)-1).Draw(t, "receipt")
		}
		t.Repeat(map[string]func(*rapid.T){
			"add":    func(t *rapid.T) { s.Receipts = append(s.Receipts, Receipt{Request: rapid.String().Draw(t, "ID")}) },
			"forget": func(t *rapid.T) { i := pick(t); s.Receipts = slices.Delete(s.Receipts, i, i+1) },
			"update": func(t *rapid.T) { s.Receipts[pick(t)].Attachments = []Attachment{{ID: rapid.String().Draw(t, "ID")}} },
			"": func(t *rapid.T) {
				want, _ := json.MarshalIndent(s, "", "  ")
				if got, err := e.encode(s); err != nil || string(got) != string(want)+"\n" {
					t.Fatalf("got %s, %v, want %s", got, err, want)
				}
			},
		})
	})
}

// BenchmarkUpdate writes to the disk of TMPDIR.
func BenchmarkUpdate(b *testing.B) {
	for _, receipts := range []int{0, 256} {
		b.Run(fmt.Sprint(receipts, " receipts"), func(b *testing.B) {
			f, err := Open(b.TempDir(), slog.New(slog.DiscardHandler))
			must(b, err)
			defer f.Close()
			state := sampleState(b)
			state.Receipts = slices.Repeat(state.Receipts[:1], receipts)
			for b.Loop() {
				must(b, f.Update(func(s *State) { *s = state }))
			}
		})
	}
}
