package cli

import (
	"context"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// screen records what has been written to a terminal or a pipe.
type screen struct {
	mu   sync.Mutex
	text strings.Builder
}

func (s *screen) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(p)
}

func (s *screen) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return strings.ReplaceAll(s.text.String(), "\r\n", "\n")
}

func (s *screen) await(t *testing.T, text string) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprintf("%q shows", text), func() bool { return strings.Contains(s.String(), text) })
}

// startOnTerminal runs a command on a pseudo-terminal of 40 columns. wait returns all that it wrote.
func startOnTerminal(t *testing.T, line string) (shown *screen, wait func() string) {
	t.Helper()
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	testenv.Must(t, err)
	t.Cleanup(func() { _ = master.Close() })
	fd := int(master.Fd())
	testenv.Must(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	testenv.Must(t, unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: 24, Col: 40}))
	number, err := unix.IoctlGetInt(fd, unix.TIOCGPTN)
	testenv.Must(t, err)
	terminal, err := os.OpenFile(fmt.Sprintf("/dev/pts/%d", number), os.O_RDWR|unix.O_NOCTTY, 0)
	testenv.Must(t, err)

	shown = &screen{}
	var running sync.WaitGroup
	running.Go(func() { _, _ = io.Copy(shown, master) }) // The copy ends with EIO.
	running.Go(func() {
		Run(t.Context(), strings.Fields(line), terminal, terminal)
		_ = terminal.Close()
	})
	return shown, func() string {
		running.Wait()
		return shown.String()
	}
}

func TestColourOnlyWhereItIsWanted(t *testing.T) {
	serve(t, &fakeService{gpus: []api.GPUStatus{{State: api.GPUFree}, {State: api.GPUUnavailable}, {State: "novel"}}})
	piped := run(t.Context(), "gpus").Stdout
	onTerminal := func(term, noColor, line string) string {
		t.Setenv("TERM", term)
		t.Setenv("NO_COLOR", noColor)
		_, wait := startOnTerminal(t, line)
		return wait()
	}
	got := onTerminal("xterm", "", "gpus")
	if !strings.Contains(got, "\x1b[32mfree\x1b[39m") || regexp.MustCompile("\x1b\\[3.m").ReplaceAllString(got, "") != piped {
		t.Errorf("got %q, want it coloured and laid out like %q", got, piped)
	}
	for name, got := range map[string]string{
		"a pipe":          run(t.Context(), "gpus").Stdout,
		"JSON":            onTerminal("xterm", "", "gpus -o json"),
		"NO_COLOR":        onTerminal("xterm", "1", "gpus"),
		"a dumb terminal": onTerminal("dumb", "", "gpus"),
	} {
		if strings.Contains(got, "\x1b") || !strings.Contains(got, "free") {
			t.Errorf("%s got %q", name, got)
		}
	}
}

// serveWaiting answers an attach once texts is closed, and reports each text until then.
func serveWaiting(t *testing.T) chan<- string {
	texts := make(chan string, 2)
	serve(t, &fakeService{during: func(ctx context.Context) {
		for {
			select {
			case text, open := <-texts:
				if !open {
					return
				}
				async.ReportProgress(ctx, text)
			case <-ctx.Done():
				return
			}
		}
	}})
	return texts
}

func TestTerminalShowsProgressOnOneLineAndErasesIt(t *testing.T) {
	t.Setenv("TERM", "xterm")
	texts := serveWaiting(t)
	shown, wait := startOnTerminal(t, "attach p")
	texts <- "place 2"
	shown.await(t, "s] place 2")
	texts <- "\x1b[2J\n" + strings.Repeat("long ", 20)
	shown.await(t, `s] \x1b[2J\nlong`)
	close(texts)

	lines := strings.Split(wait(), "\r\x1b[K")
	if last := lines[len(lines)-1]; !strings.HasPrefix(last, "note: ") {
		t.Errorf("the line was not erased before the result: %q", last)
	}
	for _, line := range lines[:len(lines)-1] {
		if len(line) >= 40 || strings.ContainsAny(line, "\n\x1b") {
			t.Errorf("%q does not stay on its line", line)
		}
	}
}

func TestPipeGetsProgressOnlyWithTheWaitFlag(t *testing.T) {
	serve(t, &fakeService{during: func(ctx context.Context) { async.ReportProgress(ctx, "place 2") }})
	if got := run(t.Context(), "attach p"); got.Exit != 0 || strings.Contains(got.Stdout+got.Stderr, "place") {
		t.Errorf("got %+v", got)
	}

	texts := serveWaiting(t)
	var stdout, stderr screen
	exit := make(chan int, 1)
	go func() { exit <- Run(t.Context(), strings.Fields("attach p --wait 1h -o json"), &stdout, &stderr) }()
	texts <- "place\a2"
	stderr.await(t, `place\a2`+"\n")
	close(texts)
	if got := (outcome{<-exit, stdout.String(), stderr.String()}); got.Exit != 0 || decode[api.Result](t, got).Attachments == nil {
		t.Errorf("got %+v", got)
	}
}
