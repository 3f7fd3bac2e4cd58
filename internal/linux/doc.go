// Package linux wraps the system calls with which the daemon works inside a container: threads that enter its
// mount namespace, and descriptors that stay valid whatever the container does to their paths.
// It also identifies the peer of a Unix socket, and replaces files atomically.
package linux
