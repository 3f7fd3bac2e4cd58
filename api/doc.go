// Package api is the Go client of gpuhotplugd, and the types that travel on its socket.
// It imports only the standard library.
//
// The daemon speaks JSON-RPC 2.0, one value per line, on a Unix socket that only root may use.
// An agent in a pod should mount the socket's folder, which survives restarts of the daemon.
//
// # Errors
//
// Every error is an [*Error] with a [Kind]. Test for one with [errors.Is], and get the details with [errors.As].
//
// # Time limits
//
// A call has none but that of its context. Ending the context disconnects. That takes a request out of the
// queue, but one that the daemon has recorded goes on, and is done or undone. [WithProgress] tells what a
// call is waiting for.
//
// # Restarts of the daemon
//
// Each call connects anew, so a [Client] outlives them. A call that meets one fails with [ErrUnavailable],
// unless the client came from [Client.WithRetry] or the call was queueing for GPUs: those are sent again,
// under the same request ID. A [Subscription] ends, and the next one starts from a new snapshot.
//
// # Compatibility
//
// Later releases keep what is here, and add fields, states and error kinds. Tolerate the ones you do not know,
// and name the fields in struct literals. An older daemon refuses a method or param that it does not know
// with [ErrInvalid], and [Client.Discover] tells which it has.
package api
