// Package journal formats log lines and errors as single lines, with the priorities that systemd's journal reads.
package journal

import (
	"fmt"
	"io"
	"log/slog"
	"os"
	"regexp"

	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/internal/advice"
)

// NewLogger returns a logger that writes a line of key=value pairs for each record.
// If out is connected to the journal, which adds its own timestamps, a line starts with its priority instead of the time.
func NewLogger(out *os.File, level slog.Leveler) *slog.Logger {
	options := &slog.HandlerOptions{Level: level, ReplaceAttr: flattenErrors}
	if !isJournal(out) {
		return slog.New(slog.NewTextHandler(out, options))
	}
	return slog.New(slog.NewTextHandler(priorityWriter{out}, options))
}

func flattenErrors(_ []string, attr slog.Attr) slog.Attr {
	if err, ok := attr.Value.Any().(error); ok {
		return slog.String(attr.Key, advice.OneLine(err))
	}
	return attr
}

// isJournal compares JOURNAL_STREAM with out, because a process whose output is redirected inherits the variable too.
func isJournal(out *os.File) bool {
	var stat unix.Stat_t
	return unix.Fstat(int(out.Fd()), &stat) == nil && os.Getenv("JOURNAL_STREAM") == fmt.Sprintf("%d:%d", stat.Dev, stat.Ino)
}

// priorityWriter prefixes each line with its priority. It relies on [slog.TextHandler] writing a record in one call,
// and escaping the line breaks in the record.
type priorityWriter struct{ out io.Writer }

var lineStart = regexp.MustCompile(`^(?:time=\S+ )?(level=([A-Z]+))`)

func (p priorityWriter) Write(line []byte) (int, error) {
	at := lineStart.FindSubmatchIndex(line)
	if at == nil {
		return p.out.Write(line)
	}
	_, err := fmt.Fprintf(p.out, "<%d>%s", priority(string(line[at[4]:at[5]])), line[at[2]:])
	return len(line), err
}

// priority returns syslog's number for a level.
func priority(level string) int {
	switch level {
	case "ERROR":
		return 3
	case "WARN":
		return 4
	case "DEBUG":
		return 7
	default:
		return 6
	}
}
