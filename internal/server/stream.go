package server

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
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

type notification struct {
	JSONRPC string `json:"jsonrpc"`
	Method  string `json:"method"`
	Params  any    `json:"params"`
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
