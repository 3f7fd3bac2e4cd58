package ledger

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// ErrNewer marks a ledger from a later release.
var ErrNewer = errors.New("it was written by a later release")

// decode is strict, because a root daemon acts on the result. Refusing a ledger is cheap, since it is then rebuilt.
func decode(text []byte) (State, error) {
	var header struct {
		Version int `json:"version"`
	}
	if err := json.Unmarshal(text, &header); err != nil {
		return State{}, err
	}
	if header.Version > Version {
		return State{}, fmt.Errorf("%w (format %d; this one reads up to %d)", ErrNewer, header.Version, Version)
	}
	var state State
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&state); err != nil {
		return State{}, err
	}
	if state.Version >= 1 { // Each later format only adds fields.
		state.Version = Version
	}
	// Go can parse timestamps that it cannot encode. With one of those, no later change could be saved.
	if _, err := json.Marshal(state); err != nil {
		return State{}, err
	}
	return state, state.Validate()
}

// Validate checks what the rest of the daemon relies on.
func (s State) Validate() error {
	if s.Version != Version || s.BootID == "" {
		return errors.New("no format version or boot ID")
	}
	ids := map[string]bool{"": true}
	for _, a := range s.Attachments {
		if ids[a.ID] || !a.valid() {
			return fmt.Errorf("attachment %q is incomplete or repeated", a.ID)
		}
		ids[a.ID] = true
	}
	targets := map[target.Target]bool{}
	for _, g := range s.Grants {
		c := g.Container
		if targets[g.Target] || !g.Target.Complete() || c.ID == "" || c.PID <= 0 || !strings.Contains(c.Cgroup, c.ID) {
			return fmt.Errorf("the grant to %q is incomplete or repeated", g.Target)
		}
		targets[g.Target] = true
	}
	return nil
}

func (a Attachment) valid() bool {
	if !a.Target.Complete() {
		return false
	}
	hasGPU := a.DeviceID != "" && a.GPU.UUID != "" && len(a.GPU.Files) > 0
	switch a.Phase {
	case Reserving:
		return true
	case Granting, Attached:
		return hasGPU
	case Revoking, Releasing:
		return hasGPU && slices.Contains([]OnBusy{Refuse, Wait, Kill}, a.Revocation.OnBusy)
	}
	return false
}
