//go:build bench

package fleet

import (
	"context"
	"fmt"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpuhotplug/gpuhotplug/internal/async"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

const (
	patience = 5 * time.Minute
	// workers is how many nodes are prepared at once.
	workers = 16
)

// poll repeats check until it succeeds, and otherwise returns its last error.
func poll(ctx context.Context, interval time.Duration, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		if err := check(); err == nil || !async.Sleep(ctx, interval) {
			return err
		}
	}
}

func await(t *testing.T, what string, check func() error) {
	t.Helper()
	if err := poll(t.Context(), 250*time.Millisecond, check); err != nil {
		t.Fatalf("wait until %s: %v", what, err)
	}
}

// forEach calls do for each node, for at most limit nodes at once, and fails the test at the first error.
func forEach(t *testing.T, nodes []*node, limit int, do func(context.Context, *node) error) {
	t.Helper()
	group, ctx := errgroup.WithContext(t.Context())
	group.SetLimit(limit)
	for _, n := range nodes {
		group.Go(func() error {
			if err := do(ctx, n); err != nil {
				return fmt.Errorf("%s: %w", n.name, err)
			}
			return nil
		})
	}
	testenv.Must(t, group.Wait())
}
