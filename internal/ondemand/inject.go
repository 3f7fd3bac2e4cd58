package ondemand

import (
	"context"
	"errors"
	"maps"
	"sync"

	"github.com/gpuhotplug/gpuhotplug/internal/container"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// injectFiles starts to give each container the files of this version of the driver, once. Under NRI it has them already.
func (n *Node) injectFiles(ctx context.Context, list containerList, version string, tasks *sync.WaitGroup) {
	n.mu.Lock()
	defer n.mu.Unlock()
	maps.DeleteFunc(n.injected, func(id, _ string) bool { return !list.running[id].Complete() })
	for id, t := range list.running {
		if version == "" || n.injected[id] == version || len(list.unitsOf(t)) == 0 {
			continue
		}
		n.injected[id] = version
		tasks.Go(func() { // A container can make this hang.
			if err := n.inject(ctx, t); err != nil && ctx.Err() == nil {
				n.deps.Log.Warn("a container lacks some of the driver's files until it gets a GPU", "target", t.String(), "error", err)
			}
		})
	}
}

func (n *Node) inject(ctx context.Context, t target.Target) error {
	c, running, err := n.deps.Runtime.Running(ctx, t)
	if !running {
		return err
	}
	ref, err := n.deps.Host.Locate(c.ID, c.PID)
	if err == nil {
		_, err = n.deps.Inject(ref)
	}
	if err != nil && !errors.Is(err, container.ErrEnded) {
		if now, running, _ := n.deps.Runtime.Running(ctx, t); !running || now.ID != c.ID {
			return nil // A container that exits can fail any call.
		}
		return err
	}
	return nil
}
