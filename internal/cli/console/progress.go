package console

import (
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
)

const (
	// redrawInterval is also how long a command runs before the line appears, so that a quick command does not flicker.
	redrawInterval = 250 * time.Millisecond
	eraseLine      = "\r\x1b[K"
)

// ShowProgress returns a function that reports on stderr what the command is waiting for.
// If stderr is not a terminal, the function prints whole lines, or is nil unless always is set.
func (c *Console) ShowProgress(always bool) func(text string) {
	switch {
	case render.Columns(c.stderr) > 0:
		c.waiting = &statusLine{terminal: c.stderr, since: time.Now()}
		return c.waiting.set
	case always:
		return func(text string) { _, _ = fmt.Fprintln(c.stderr, render.Escape(text)) }
	}
	return nil
}

// statusLine is a line of a terminal that is rewritten in place.
type statusLine struct {
	terminal io.Writer
	since    time.Time

	mu          sync.Mutex
	text, shown string
	// timer is nil while there is no text.
	timer *time.Timer
}

func (l *statusLine) set(text string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.text = render.Escape(text)
	if l.timer == nil {
		l.timer = time.AfterFunc(redrawInterval, l.draw)
	}
}

func (l *statusLine) draw() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.timer == nil {
		return
	}
	// The line is cut to the width of the terminal, because a line that wraps cannot be erased.
	line := fmt.Sprintf("[%v] %s", time.Since(l.since).Truncate(time.Second), l.text)
	if line = fmt.Sprintf("%.*s", max(render.Columns(l.terminal)-1, 0), line); line != l.shown {
		_, _ = io.WriteString(l.terminal, eraseLine+line)
		l.shown = line
	}
	l.timer.Reset(redrawInterval)
}

func (l *statusLine) erase() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.timer != nil {
		l.timer.Stop()
	}
	if l.shown != "" {
		_, _ = io.WriteString(l.terminal, eraseLine)
	}
	l.timer, l.shown = nil, ""
}
