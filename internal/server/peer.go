package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// peer is the process at the other end of a connection.
type peer struct {
	pid int32
	uid uint32
	// command is for the log only: a process chooses its own, and may be gone.
	command string
}

func (p peer) LogValue() slog.Value {
	return slog.GroupValue(slog.Int("pid", int(p.pid)), slog.String("command", p.command))
}

func peerOf(conn *net.UnixConn) (peer, error) {
	var cred *unix.Ucred
	raw, err := conn.SyscallConn()
	if err == nil {
		err = control(raw, func(fd int) (err error) {
			cred, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
			return err
		})
	}
	if err != nil {
		return peer{}, fmt.Errorf("identify the caller: %w", err)
	}
	comm, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", cred.Pid))
	return peer{pid: cred.Pid, uid: cred.Uid, command: strings.TrimSuffix(string(comm), "\n")}, nil
}

// awaitHangup returns when the peer has closed both directions of socket, or ctx ends.
//
// EOF alone does not say that: `echo ... | socat` shuts its sending side and waits for the answer.
// The socket must be a duplicate of the connection's, because waiting takes its read lock.
func awaitHangup(ctx context.Context, socket *os.File) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return
	}
	defer context.AfterFunc(ctx, func() { _ = socket.SetReadDeadline(time.Now()) })()
	// The runtime calls this again after every event on the socket.
	_ = raw.Read(func(fd uintptr) bool {
		fds := []unix.PollFd{{Fd: int32(fd)}}
		for {
			if _, err := unix.Poll(fds, 0); !errors.Is(err, unix.EINTR) {
				return fds[0].Revents&unix.POLLHUP != 0
			}
		}
	})
}

// linger gives a refused peer a second to finish writing. Most clients stop at EPIPE without reading the reply.
func linger(conn *net.UnixConn) {
	_ = conn.CloseWrite()
	_ = conn.SetReadDeadline(time.Now().Add(time.Second))
	_, _ = io.CopyN(io.Discard, conn, maxRequest)
	_ = conn.Close()
}

func control(raw syscall.RawConn, do func(fd int) error) error {
	var err error
	controlErr := raw.Control(func(fd uintptr) { err = do(int(fd)) })
	return errors.Join(controlErr, err)
}
