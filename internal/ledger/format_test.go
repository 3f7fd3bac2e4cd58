package ledger

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"reflect"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// sample returns the ledger of a released format. Those files never change.
func sample(t testing.TB, version int) []byte {
	t.Helper()
	text, err := os.ReadFile(fmt.Sprintf("testdata/v%d.json", version))
	if err != nil {
		t.Fatalf("every format needs a sample: %v", err)
	}
	return text
}

func sampleState(t testing.TB) State {
	state, err := decode(sample(t, Version))
	must(t, err)
	return state
}

func TestEveryReleasedFormatOpens(t *testing.T) {
	for version := 1; version <= Version; version++ {
		if state := open(t, directoryWith(t, sample(t, version))).Ledger.View(); len(state.Attachments) == 0 || len(state.Grants) == 0 || len(state.Receipts) == 0 {
			t.Errorf("format %d opens as %+v", version, state)
		}
	}
}

func TestTheCurrentFormatIsWrittenBackTheSame(t *testing.T) {
	f := open(t, directoryWith(t, sample(t, Version)))
	must(t, os.Remove(f.Path()))
	must(t, f.Ledger.Commit(func(*State) error { return nil }))
	if diff := cmp.Diff(string(compactSample(t)), string(read(t, f.Path()))); diff != "" {
		t.Errorf("a new format needs a new Version (-sample +written):\n%s", diff)
	}
}

func TestALedgerWithoutNewerFeaturesKeepsItsFormat(t *testing.T) {
	for version := 1; version < Version; version++ {
		f := open(t, directoryWith(t, sample(t, version)))
		must(t, os.Remove(f.Path()))
		must(t, f.Ledger.Commit(func(*State) error { return nil }))
		var want bytes.Buffer
		must(t, json.Compact(&want, sample(t, version)))
		if diff := cmp.Diff(want.String()+"\n", string(read(t, f.Path()))); diff != "" {
			t.Errorf("the release of format %d could not read it (-sample +written):\n%s", version, diff)
		}
	}
}

// An earlier release takes a field that it does not know for corruption, so a new field needs a new Version too.
func TestTheSampleHasEveryFieldAndPhase(t *testing.T) {
	state, set := sampleState(t), map[string]bool{}
	noteFields(reflect.ValueOf(state), "State", set)
	for _, word := range []any{Reserving, Granting, Attached, Revoking, Releasing, Detached, Undone, PodEnded, Reclaimed, Taken, Rebooted, Expired, Idle, Moving, Moved, Refuse, Wait, Kill} {
		set[fmt.Sprint(word)] = bytes.Contains(sample(t, Version), fmt.Appendf(nil, `: "%s"`, word))
	}
	for name, ok := range set {
		if !ok {
			t.Errorf("the sample lacks %s", name)
		}
	}
}

func noteFields(v reflect.Value, path string, set map[string]bool) {
	set[path] = set[path] || !v.IsZero()
	switch v.Kind() {
	case reflect.Slice:
		for i := range v.Len() {
			noteFields(v.Index(i), path, set)
		}
	case reflect.Struct:
		for field, value := range v.Fields() {
			if field.IsExported() && field.Tag.Get("json") != "-" {
				noteFields(value, v.Type().String()+"."+field.Name, set)
			}
		}
	}
}

func TestWhatTheDaemonReliesOnIsChecked(t *testing.T) {
	for name, spoil := range map[string]func(*State){
		"no boot ID":            func(s *State) { s.BootID = "" },
		"no ID":                 func(s *State) { s.Attachments[0].ID = "" },
		"an ID twice":           func(s *State) { s.Attachments[0].ID = s.Attachments[1].ID },
		"an unknown phase":      func(s *State) { s.Attachments[2].Phase = "lent" },
		"no pod UID":            func(s *State) { s.Attachments[0].Target.PodUID = "" },
		"no device nodes":       func(s *State) { s.Attachments[2].GPU.Files = nil },
		"no revocation":         func(s *State) { s.Attachments[3].Revocation = Revocation{} },
		"a grant twice":         func(s *State) { s.Grants = append(s.Grants, s.Grants[0]) },
		"no PID":                func(s *State) { s.Grants[0].Container.PID = -1 },
		"someone else's cgroup": func(s *State) { s.Grants[0].Container.Cgroup = "/system.slice" },
	} {
		state := sampleState(t)
		if spoil(&state); state.Validate() == nil {
			t.Errorf("a ledger with %s is valid", name)
		}
	}
}

// FuzzDecode checks that a ledger which is accepted can be saved, and then opens as the same.
func FuzzDecode(f *testing.F) {
	f.Add(sample(f, Version))
	f.Add([]byte(`{"version":1,"bootID":"b","receipts":[{"at":"2026-01-02T03:04:05+23:00"}]}`))
	f.Add([]byte(`{"version":1,"bootID":"b","receipts":[{"at":"2026-01-02T03:04:05+24:00"}]}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		state, err := decode(text)
		if err != nil {
			return
		}
		saved, err := json.Marshal(state)
		must(t, err)
		again, err := decode(saved)
		must(t, err)
		if resaved, err := json.Marshal(again); err != nil || !bytes.Equal(resaved, saved) {
			t.Fatalf("%s opens as %s, %v", saved, resaved, err)
		}
		if _, err := decode(saved[:len(text)%len(saved)]); err == nil {
			t.Fatalf("a truncated %s is accepted", saved)
		}
	})
}

// compactSample is the sample of the current format as this release writes it.
func compactSample(t *testing.T) []byte {
	var text bytes.Buffer
	must(t, json.Compact(&text, sample(t, Version)))
	return append(text.Bytes(), '\n')
}
