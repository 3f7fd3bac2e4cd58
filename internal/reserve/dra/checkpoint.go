package dra

import (
	"context"
	"os"

	"golang.org/x/sys/unix"
)

// PodResources has no watch. But when the kubelet has prepared or unprepared a claim, it renames a new checkpoint into its root directory.
// That is only a hint to ask the kubelet now: we do not read the file, and every caller also polls.

// Checkpointed returns a channel that is closed when the kubelet next replaces one of its checkpoints.
func (n *Node) Checkpointed() <-chan struct{} { return n.checkpointed.Next() }

// watchCheckpoints returns when ctx ends, or at once if the directory cannot be watched.
func (n *Node) watchCheckpoints(ctx context.Context) {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return
	}
	events := os.NewFile(uintptr(fd), "inotify")
	defer events.Close()
	if _, err := unix.InotifyAddWatch(fd, n.kubeletDir, unix.IN_MOVED_TO); err != nil {
		return
	}
	defer context.AfterFunc(ctx, func() { events.Close() })()
	for buffer := make([]byte, unix.SizeofInotifyEvent+unix.NAME_MAX+1); ; {
		if _, err := events.Read(buffer); err != nil {
			return
		}
		n.checkpointed.Broadcast()
	}
}
