package server

import (
	"unicode/utf8"

	"github.com/sourcegraph/jsonrpc2"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
)

// errorData is the data member of every error.
type errorData struct {
	Kind      api.Kind      `json:"kind"`
	Processes []api.Process `json:"processes,omitempty"`
}

func rpcError(err error) *jsonrpc2.Error {
	described := api.AsError(err)
	out := &jsonrpc2.Error{Code: codeOf(described.Kind), Message: truncate(advice.OneLine(err))}
	out.SetError(errorData{Kind: described.Kind, Processes: described.Processes})
	return out
}

func errorResponse(id jsonrpc2.ID, err error) *jsonrpc2.Response {
	return &jsonrpc2.Response{ID: id, Error: rpcError(err)}
}

func interrupted(cause error) error {
	return api.Errorf(api.ErrUnavailable, "gpuhotplugd is stopping, or the caller disconnected: %w", cause)
}

// truncate limits the encoded size of a message, in which a character such as < takes six bytes.
func truncate(message string) string {
	size := 0
	for i, r := range message {
		if r < ' ' || r == '<' || r == '>' || r == '&' {
			size += len(`\u003c`)
		} else {
			size += utf8.RuneLen(r)
		}
		if size > maxErrorMessage {
			return message[:i] + "... (truncated)"
		}
	}
	return message
}

// protocolError describes an invalid request for which JSON-RPC defines its own code.
func protocolError(code int64, format string, args ...any) *jsonrpc2.Error {
	out := rpcError(api.Errorf(api.ErrInvalid, format, args...))
	out.Code = code
	return out
}

// codeOf uses JSON-RPC's own code where there is one. In the other codes, the last digit is gpuhotplugctl's exit status.
func codeOf(kind api.Kind) int64 {
	switch kind {
	case api.ErrInvalid:
		return jsonrpc2.CodeInvalidParams
	case api.ErrNotFound:
		return -32003
	case api.ErrInsufficient:
		return -32004
	case api.ErrBusy:
		return -32005
	case api.ErrUnsupported:
		return -32006
	case api.ErrDenied:
		return -32007
	case api.ErrUnavailable:
		return -32008
	default:
		return jsonrpc2.CodeInternalError
	}
}
