package config

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"unicode/utf8"

	"github.com/pelletier/go-toml/v2"
)

// assignedKey matches the key at the start of a line. The decoder names no key in most of its errors.
var assignedKey = regexp.MustCompile(`^\s*([\w.-]{1,80})\s*[=:]`)

// bareWord matches a value, or a list's item, that is a word without quotes. The decoder takes "target" or "team" for a mistyped true.
var bareWord = regexp.MustCompile(`^\s*[\w.-]+\s*=\s*(?:\[\s*(?:"[^"]*"\s*,\s*)*)?([A-Za-z][\w./-]{0,79})\s*(?:[,\]#]|$)`)

// syntaxError locates an error of the TOML decoder in text. The decoder reads a character that is not ASCII byte by byte,
// so it would report a pasted no-break space as "Â".
func syntaxError(name string, text []byte, err error) error {
	// The message is escaped, because the decoder quotes keys with their control characters.
	cause, remedy := strconv.Quote(err.Error()), `write each setting once, as key = "value"`
	if cause = cause[1 : len(cause)-1]; !utf8.Valid(text) {
		remedy = "save the file as UTF-8"
	}
	located, ok := errors.AsType[*toml.DecodeError](err)
	if !ok {
		return fmt.Errorf("%s: %s: %s", name, cause, remedy)
	}
	line, column := located.Position()
	lines := bytes.Split(text, []byte("\n"))
	line = min(line, len(lines))
	where := fmt.Sprintf("%s:%d", name, line)
	if key := assignedKey.FindSubmatch(lines[line-1]); key != nil {
		where += ": " + string(key[1])
	}
	if word := bareWord.FindSubmatch(lines[line-1]); word != nil {
		cause, remedy = fmt.Sprintf("%s has no quotes", word[1]), fmt.Sprintf("write it as %q", word[1])
	}
	if column <= len(lines[line-1]) {
		switch r, size := utf8.DecodeRune(lines[line-1][column-1:]); {
		case size > 1:
			cause, remedy = fmt.Sprintf("unexpected character %#U", r), "retype it as a plain space, quote or letter"
		case r == '\r' && column < len(lines[line-1]):
			remedy = "save the file with LF or CRLF at the end of each line"
		}
	}
	return fmt.Errorf("%s: %s: %s", where, cause, remedy)
}
