//go:build bench

package fleet

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
)

// stopDaemons stops every daemon, and waits until the API server has lost their connections, as it would at a process's exit.
func (f *fleet) stopDaemons() {
	before := f.connections()
	forEach(f.t, f.nodes, len(f.nodes), func(_ context.Context, n *node) error { return n.daemon.stop() })
	await(f.t, "the daemons' connections are closed", func() error {
		for _, n := range f.nodes {
			n.daemon.cluster.Close()
		}
		if closed := before - f.connections(); closed < len(f.nodes) {
			return fmt.Errorf("%d of %d are", closed, len(f.nodes))
		}
		return nil
	})
}

// restartDaemons starts every daemon at the same moment, and returns when all have listed what they watch.
// Each must still have the slave pod that it had before.
func (f *fleet) restartDaemons() string {
	start, took := time.Now(), make(series, len(f.nodes))
	forEach(f.t, f.nodes, len(f.nodes), func(ctx context.Context, n *node) error {
		before := n.daemon.ledger.View().Attachments.SlavePods()
		if err := f.startAndSync(ctx, n); err != nil {
			return err
		}
		took[slices.Index(f.nodes, n)] = time.Since(start)
		if after := n.daemon.ledger.View().Attachments.In(ledger.Attached).SlavePods(); !slices.Equal(before, after) {
			return fmt.Errorf("the slave pods were %v, and are now %v", before, after)
		}
		return nil
	})
	return fmt.Sprintf("half of the daemons in sync after %.1f s, and all after %.1f s", took.quantile(0.5).Seconds(), took.quantile(1).Seconds())
}
