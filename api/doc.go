// Package api is the Go client of gpuhotplugd, and the types that travel on its socket.
//
// The daemon speaks JSON-RPC 2.0, one value per line, on a Unix socket that only root may use.
// Later releases add fields, states and error kinds, so tolerate the ones you do not know.
package api
