package hotplug

import "context"

// AwaitTurn returns once [Manager.Run] has gone round since the last call, and prods it if it has not.
// Run does so whatever hangs around it, so a call that never returns means that the daemon itself is stuck.
func (m *Manager) AwaitTurn(ctx context.Context) error {
	if len(m.turned) == 0 {
		nudge(m.kick)
	}
	select {
	case <-m.turned:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
