package server

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"unicode/utf8"

	"github.com/sourcegraph/jsonrpc2"
)

const maxDepth = 16

// refusal is the answer to a line that does not reach a method.
type refusal struct {
	// id is nil when the request's is unknown.
	id  json.RawMessage
	err *jsonrpc2.Error
	// silent is set for a notification, which gets no reply.
	silent bool
}

func refusef(id json.RawMessage, code int64, format string, args ...any) *refusal {
	return &refusal{id: id, err: protocolError(code, format, args...)}
}

// checkEnvelope returns nil for a request that the library decodes without loss.
func checkEnvelope(line []byte) *refusal {
	const invalid = jsonrpc2.CodeInvalidRequest
	if bad := checkSyntax(line); bad != nil {
		return bad
	}
	envelope, repeated := members(line)
	id, hasID := envelope["id"]
	if hasID && !validID(id) {
		return refusef(nil, invalid, `"id" must be a string, or a whole number from 0 to 2^63-1`)
	}
	if repeated != "" {
		return refusef(id, invalid, "the request has %s twice: give it once", repeated)
	}
	for _, name := range slices.Sorted(maps.Keys(envelope)) {
		if !slices.Contains([]string{"jsonrpc", "id", "method", "params"}, name) {
			return refusef(id, invalid, "the request has the unknown member %.64q: use jsonrpc, id, method and params", name)
		}
	}
	var version string
	if err := json.Unmarshal(envelope["jsonrpc"], &version); err != nil || version != "2.0" {
		return refusef(id, invalid, `the request must have "jsonrpc": "2.0"`)
	}
	if !bytes.HasPrefix(envelope["method"], []byte(`"`)) {
		return refusef(id, invalid, `the request must have a "method" that is a string`)
	}
	// The library keeps only the last of two params of one name, so this cannot wait for the method.
	if _, repeated := members(envelope["params"]); repeated != "" {
		bad := refusef(id, jsonrpc2.CodeInvalidParams, "param %s is given twice: give it once", repeated)
		bad.silent = !hasID
		return bad
	}
	return nil
}

func checkSyntax(line []byte) *refusal {
	if !utf8.Valid(line) {
		return refusef(nil, jsonrpc2.CodeParseError, "the request is not UTF-8: encode it as UTF-8")
	}
	if tooDeep(line) {
		return refusef(nil, jsonrpc2.CodeInvalidRequest, "the request nests deeper than the limit of %d levels", maxDepth)
	}
	if err := json.Unmarshal(line, new(json.RawMessage)); err != nil {
		return refusef(nil, jsonrpc2.CodeParseError, "the request is not JSON (%v): send one whole JSON value per line", err)
	}
	switch line[0] {
	case '{':
		return nil
	case '[':
		return refusef(nil, jsonrpc2.CodeInvalidRequest, "batches are not supported: send one request per line")
	default:
		return refusef(nil, jsonrpc2.CodeInvalidRequest, "the request must be a JSON object")
	}
}

func validID(id json.RawMessage) bool {
	_, err := strconv.ParseUint(string(id), 10, 63)
	return err == nil || id[0] == '"'
}

func tooDeep(line []byte) bool {
	depth, quoted := 0, false
	for i := 0; i < len(line) && depth <= maxDepth; i++ {
		switch c := line[i]; {
		case c == '"':
			quoted = !quoted
		case quoted && c == '\\':
			i++
		case !quoted && (c == '{' || c == '['):
			depth++
		case !quoted && (c == '}' || c == ']'):
			depth--
		}
	}
	return depth > maxDepth
}

// members splits a well-formed JSON object, and returns nil for any other value.
// If a name occurs twice, repeated is that name in quotes.
func members(value json.RawMessage) (byName map[string]json.RawMessage, repeated string) {
	in := json.NewDecoder(bytes.NewReader(value))
	if open, _ := in.Token(); open != json.Delim('{') {
		return nil, ""
	}
	byName = map[string]json.RawMessage{}
	for in.More() {
		token, _ := in.Token()
		name, _ := token.(string)
		var member json.RawMessage
		if err := in.Decode(&member); err != nil {
			return nil, ""
		}
		if _, seen := byName[name]; seen {
			repeated = fmt.Sprintf("%.64q", name)
		}
		byName[name] = member
	}
	return byName, repeated
}
