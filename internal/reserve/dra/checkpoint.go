package dra

import (
	"context"
	"log/slog"
	"os"

	"golang.org/x/sys/unix"
)

// PodResources has no watch. But when the kubelet has prepared or unprepared a claim, it renames a new checkpoint into its root directory.
// That is only a hint to ask the kubelet now: we do not read the file, and every caller also polls.

// Checkpointed returns a channel that is closed when the kubelet next replaces one of its checkpoints.
func (n *Node) Checkpointed() <-chan struct{} { return n.checkpointed.Next() }

// WatchCheckpoints watches the kubelet's directory for [Node.Checkpointed] until ctx ends, and logs a failure.
// Like [Node.Run], it starts only when a ResourceSlice or a claim is first asked for.
func (n *Node) WatchCheckpoints(ctx context.Context, log *slog.Logger) {
	select {
	case <-ctx.Done():
	case <-n.needed:
		if err := n.watchCheckpoints(ctx); ctx.Err() == nil {
			log.Warn("cannot watch the kubelet's directory, so attaches take a little longer: check kubelet_dir and the limits in /proc/sys/fs/inotify",
				"directory", n.kubeletDir, "error", err)
		}
	}
}

// watchCheckpoints runs until inotify fails. The end of ctx closes the descriptor, so it also causes an error.
func (n *Node) watchCheckpoints(ctx context.Context) error {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return err
	}
	events := os.NewFile(uintptr(fd), "inotify")
	defer events.Close()
	if _, err := unix.InotifyAddWatch(fd, n.kubeletDir, unix.IN_MOVED_TO); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { events.Close() })()
	for buffer := make([]byte, unix.SizeofInotifyEvent+unix.NAME_MAX+1); ; {
		if _, err := events.Read(buffer); err != nil {
			return err
		}
		n.checkpointed.Broadcast()
	}
}
