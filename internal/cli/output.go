package cli

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// table is rows of cells.
type table [][]string

// print writes result as JSON, or its tables, as -o says.
func (a *app) print(result any, tables ...table) {
	if a.output == outputJSON {
		a.printJSON(result)
		return
	}
	for i, t := range slices.DeleteFunc(tables, func(t table) bool { return len(t) == 0 }) {
		if i > 0 {
			a.out.WriteByte('\n')
		}
		t.writeTo(&a.out, wantsColour(a.stdout))
	}
}

// withoutEmpty drops those of the named columns that have nothing under their heading.
func (t table) withoutEmpty(headings ...string) table {
	for _, heading := range headings {
		i := slices.Index(t[0], heading)
		if !slices.ContainsFunc(t[1:], func(row []string) bool { return row[i] != "" }) {
			for r, row := range t {
				t[r] = slices.Delete(row, i, i+1)
			}
		}
	}
	return t
}

// writeTo colours the columns whose heading says that they hold a state.
func (t table) writeTo(buf *bytes.Buffer, colour bool) {
	w := tabwriter.NewWriter(buf, 0, 0, 2, ' ', 0)
	for _, row := range t {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = cmp.Or(escape(cell), "-")
			if colour && i < len(t[0]) && slices.Contains([]string{"STATE", "STATUS", "OK"}, t[0][i]) {
				cells[i] = coloured(cells[i])
			}
		}
		_, _ = fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	_ = w.Flush()
}

func (a *app) printJSON(value any) { a.encode(value, "  ") }

// printJSONLine is for a command that prints one value a line.
func (a *app) printJSONLine(value any) { a.encode(value, "") }

func (a *app) encode(value any, indent string) {
	var text strings.Builder
	enc := json.NewEncoder(&text)
	enc.SetIndent("", indent)
	enc.SetEscapeHTML(false)
	if err := enc.Encode(value); err != nil {
		a.fail(api.AsError(err))
		return
	}
	// encoding/json lets DEL, C1 controls and bidirectional overrides through, and terminals act on them.
	for _, r := range text.String() {
		if r == '\n' || unicode.IsPrint(r) {
			a.out.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&a.out, `\u%04x`, unit)
		}
	}
}

// notef writes one line to stderr.
func (a *app) notef(format string, args ...any) {
	fmt.Fprintln(&a.notes, escape(fmt.Sprintf(format, args...)))
}

func (a *app) fail(err *api.Error) {
	a.exit = exitStatus(err.Kind)
	if a.output == outputJSON {
		a.printJSON(map[string]*api.Error{"error": err})
		return
	}
	a.notef("error: %s", err.Message)
	if len(err.Processes) > 0 {
		a.notes.WriteByte('\n')
		processRows(err.Processes).writeTo(&a.notes, false)
	}
}

// escape makes text safe for a terminal. Tenants choose some of what the daemon reports, such as process names.
func escape(text string) string {
	var safe strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return safe.String()
}

func exitStatus(kind api.Kind) int {
	switch kind {
	case api.ErrInvalid:
		return 2
	case api.ErrNotFound:
		return 3
	case api.ErrInsufficient:
		return 4
	case api.ErrBusy:
		return 5
	case api.ErrUnsupported:
		return 6
	case api.ErrDenied:
		return 7
	case api.ErrUnavailable:
		return 8
	default:
		return 1
	}
}
