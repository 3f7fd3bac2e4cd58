package server

import (
	"bufio"
	"bytes"
	"errors"
	"io"
)

const maxRequest = 1 << 20

var errTooLong = errors.New("line too long")

// lineReader yields the lines that are not blank. The last needs no newline.
type lineReader struct {
	in *bufio.Reader
	// skipping is set inside a line that was too long.
	skipping bool
}

// next returns errTooLong as soon as a line passes the limit, and can then be called for the line after it.
func (r *lineReader) next() ([]byte, error) {
	var line []byte
	for {
		chunk, err := r.in.ReadSlice('\n')
		partial := errors.Is(err, bufio.ErrBufferFull)
		if err != nil && !partial && !errors.Is(err, io.EOF) {
			return nil, err
		}
		if r.skipping {
			r.skipping = partial
		} else {
			line = append(line, chunk...)
		}
		if len(bytes.TrimSuffix(bytes.TrimSuffix(line, []byte("\n")), []byte("\r"))) > maxRequest {
			r.skipping = partial
			return nil, errTooLong
		}
		if partial {
			continue
		}
		if line = bytes.Trim(line, " \t\r\n"); len(line) > 0 {
			return line, nil
		}
		if err != nil {
			return nil, err
		}
	}
}
