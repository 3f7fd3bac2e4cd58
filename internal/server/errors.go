package server

import (
	"github.com/sourcegraph/jsonrpc2"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// errorData is the data member of every error.
type errorData struct {
	Kind      api.Kind      `json:"kind"`
	Processes []api.Process `json:"processes,omitempty"`
}

func rpcError(err error) *jsonrpc2.Error {
	described := api.AsError(err)
	out := &jsonrpc2.Error{Code: codeOf(described.Kind), Message: described.Message}
	out.SetError(errorData{Kind: described.Kind, Processes: described.Processes})
	return out
}

// protocolError is an invalid request for which JSON-RPC has a code of its own.
func protocolError(code int64, format string, args ...any) *jsonrpc2.Error {
	out := rpcError(api.Errorf(api.ErrInvalid, format, args...))
	out.Code = code
	return out
}

// codeOf uses JSON-RPC's own code where there is one. Elsewhere the last digit is gpuhotplugctl's exit status.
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
