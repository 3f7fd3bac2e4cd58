package ledger

import (
	"fmt"
	"sync"
	"sync/atomic"
)

// Ledger is the current state, and the way to change it. Reading never waits for the disk.
type Ledger struct {
	save  func(State) error
	state atomic.Pointer[State]

	writing sync.Mutex
	changed func()
	// behind says that the disk may differ from state.
	behind atomic.Bool
}

// New returns a ledger that starts from state, and calls save with each new one.
func New(state State, save func(State) error) *Ledger {
	l := &Ledger{save: save, changed: func() {}}
	l.state.Store(&state)
	return l
}

// View returns the current state. Do not change it.
func (l *Ledger) View() State { return *l.state.Load() }

// Watch calls changed now, and after each change before the next can begin. It replaces the last watcher.
func (l *Ledger) Watch(changed func()) {
	l.writing.Lock()
	defer l.writing.Unlock()
	l.changed = changed
	changed()
}

// Update applies edit once the result is on disk. If it fails, nothing has changed.
func (l *Ledger) Update(edit func(*State)) error { return l.write(edit, false) }

// Note applies edit whether or not it can be saved: a full disk must not keep a GPU from being taken back.
// Use it only for what the daemon would conclude again after a crash. [Ledger.Flush] catches up.
func (l *Ledger) Note(edit func(*State)) { _ = l.write(edit, true) }

// Jot is Note without a write of its own: edit reaches the disk with the next one.
func (l *Ledger) Jot(edit func(*State)) {
	l.writing.Lock()
	defer l.writing.Unlock()
	l.behind.Store(true)
	l.adopt(l.edited(edit))
}

// Flush saves the state if the disk may lack some of it.
func (l *Ledger) Flush() error {
	if !l.behind.Load() {
		return nil
	}
	return l.Update(func(*State) {})
}

func (l *Ledger) write(edit func(*State), regardless bool) error {
	l.writing.Lock()
	defer l.writing.Unlock()
	next := l.edited(edit)
	err := l.save(next)
	if err != nil {
		err = fmt.Errorf("write the ledger: %w: free space on its disk, or repair it, then retry", err)
	}
	l.behind.Store(err != nil)
	if err == nil || regardless {
		l.adopt(next)
	}
	return err
}

func (l *Ledger) edited(edit func(*State)) State {
	next := l.View().clone()
	edit(&next)
	return next
}

func (l *Ledger) adopt(next State) {
	l.state.Store(&next)
	l.changed()
}
