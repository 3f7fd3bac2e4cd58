package hotplug

import (
	"context"
	"testing"
	"time"
)

func TestAwaitTurn(t *testing.T) {
	turns := func(s scene) bool {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		return s.m.AwaitTurn(ctx) == nil
	}
	running(t, "an idle manager goes round when asked", func(t *testing.T, s scene) {
		for i := range 3 {
			if !turns(s) {
				t.Errorf("no turn %d", i)
			}
		}
	})
	running(t, "a manager that does not run makes no turn", func(t *testing.T, s scene) {
		s.daemon = newDaemon(t)
		if turns(s) {
			t.Error("got a turn")
		}
	})
}
