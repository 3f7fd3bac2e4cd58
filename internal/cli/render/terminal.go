package render

import (
	"cmp"
	"io"
	"os"

	"golang.org/x/term"
)

// Columns returns the width of the terminal at w. It returns 0 if w does not interpret escape sequences.
func Columns(w io.Writer) int {
	file, isFile := w.(*os.File)
	if !isFile || os.Getenv("TERM") == "dumb" {
		return 0
	}
	width, _, err := term.GetSize(int(file.Fd()))
	if err != nil {
		return 0
	}
	// A serial console does not know its size.
	return cmp.Or(width, 80)
}

// WantsColour follows https://no-color.org.
func WantsColour(w io.Writer) bool { return os.Getenv("NO_COLOR") == "" && Columns(w) > 0 }

// coloured adds the same number of bytes to every word, so that columns stay aligned.
func coloured(word string) string {
	const red, green, yellow, plain = "\x1b[31m", "\x1b[32m", "\x1b[33m", "\x1b[39m"
	colour := plain
	switch word {
	case "ok", "yes", "attached", "free":
		colour = green
	case "warn", "waiting", "reserving", "granting", "waiting-for-container", "waiting-for-gpu", "revoking", "releasing":
		colour = yellow
	case "fail", "no", "unavailable":
		colour = red
	}
	return colour + word + plain
}
