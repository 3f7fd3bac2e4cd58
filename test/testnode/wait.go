package testnode

import "time"

// Patience is how long anything is waited for. It is far above what a busy machine needs.
const Patience = 60 * time.Second

// Await waits until check returns nil, and returns how long that took. It fails the test with the last error.
func (n *Node) Await(what string, check func() error) time.Duration {
	n.t.Helper()
	start := time.Now()
	for {
		err, waited := check(), time.Since(start)
		if err == nil {
			return waited
		}
		if waited > Patience {
			n.t.Fatalf("waited %v until %s: %v", Patience, what, err)
		}
		// Often at first, so that short waits are measured well and long ones leave the node its cores.
		time.Sleep(min(10*time.Millisecond+waited/20, 250*time.Millisecond))
	}
}
