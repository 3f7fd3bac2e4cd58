package server

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"github.com/sourcegraph/jsonrpc2"
)

// stream reads and writes one JSON value per line. It answers malformed requests itself,
// where the library would close the connection without a word.
type stream struct {
	conn         *net.UnixConn
	lines        lineReader
	writeTimeout time.Duration
	writing      sync.Mutex
}

func newStream(conn *net.UnixConn, writeTimeout time.Duration) *stream {
	return &stream{conn: conn, lines: lineReader{in: bufio.NewReader(conn)}, writeTimeout: writeTimeout}
}

// ReadObject decodes the next well-formed request into v.
func (s *stream) ReadObject(v any) error {
	for {
		var bad *refusal
		line, err := s.lines.next()
		switch {
		case errors.Is(err, errTooLong):
			bad = refusef(nil, jsonrpc2.CodeInvalidRequest, "the request is longer than the limit of 1 MiB: send one request per line")
		case err != nil:
			return err
		default:
			bad = checkEnvelope(line)
		}
		if bad == nil {
			return json.Unmarshal(line, v)
		}
		if bad.silent {
			continue
		}
		if err := s.writeError(bad.id, bad.err); err != nil {
			return err
		}
	}
}

func (s *stream) WriteObject(v any) error {
	return s.write(v, func(line []byte) error {
		_ = s.conn.SetWriteDeadline(time.Now().Add(s.writeTimeout)) // it fails only where the write does
		_, err := s.conn.Write(line)
		return err
	})
}

// writePatiently has no deadline until ctx ends: a subscriber that was cut off could not be told why.
func (s *stream) writePatiently(ctx context.Context, v any) error {
	return s.write(v, func(line []byte) error {
		_ = s.conn.SetWriteDeadline(time.Time{})
		defer context.AfterFunc(ctx, func() { _ = s.conn.SetWriteDeadline(time.Now().Add(lastWrite)) })()
		_, err := s.conn.Write(line)
		return err
	})
}

// lastWrite is how long a subscriber that does not read can hold up a shutdown.
const lastWrite = time.Second

func (s *stream) write(v any, send func(line []byte) error) error {
	line, err := json.Marshal(v)
	if err != nil {
		return err
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	if err = send(append(line, '\n')); err != nil {
		// Nothing can follow half a line. Shutting both directions raises POLLHUP, which ends the session.
		_, _ = s.conn.CloseWrite(), s.conn.CloseRead()
	}
	return err
}

// writeError exists because the library cannot send a null ID.
func (s *stream) writeError(id json.RawMessage, err *jsonrpc2.Error) error {
	return s.WriteObject(map[string]any{"jsonrpc": "2.0", "id": id, "error": err})
}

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
