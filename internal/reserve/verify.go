package reserve

import (
	"context"
	"errors"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/reserve/dra"
)

// A slave pod can keep running although the scheduler no longer counts its GPUs. This file marks such a pod as ended,
// so that its GPUs are revoked and reserved again like those of a deleted one.

const (
	// verifyInterval is the time between two checks of what offers the node's GPUs. They call neither the kubelet nor the API server
	// unless that has changed.
	verifyInterval = 10 * time.Second
	// restartTime is how long a DRA driver, or a device plugin that ran beside it, may be down before we take the other to have replaced it.
	restartTime = time.Minute
)

func (p *Pool) verifySlaves(ctx context.Context) {
	var stillOffered time.Time
	for tick := time.Tick(verifyInterval); ctx.Err() == nil; {
		claimsChanged := p.dra.ClaimsChanged()
		slaves, err := p.Slaves(ctx) // while they are unknown, there is nothing to mark
		for _, s := range slaves {
			p.verifyClaim(ctx, s)
		}
		select {
		case <-ctx.Done():
		case <-claimsChanged:
		case <-tick:
			if err == nil {
				stillOffered = p.verifyKind(ctx, slaves, stillOffered)
			}
		}
	}
}

// verifyClaim notices that a slave pod's claim has gone or lost its allocation.
// A pending claim can simply be deleted. An allocated one goes only if somebody also removes its finalizer.
func (p *Pool) verifyClaim(ctx context.Context, s Slave) {
	if _, creating := p.awaitingClaim.Load(s.Name); s.DeviceClass == "" || s.Ended != "" || creating {
		return
	}
	least := dra.Pending
	if s.Admitted {
		least = dra.Allocated
	}
	if state, known := p.dra.CachedClaim(s.Name); !known || state >= least {
		return
	}
	// The watch of the claims can lag behind that of the pods.
	if state, err := p.dra.Claim(ctx, s.Name); err == nil && state < least {
		p.cache.end(s.Name, "its ResourceClaim was deleted or deallocated")
	}
}

// verifyKind notices that the node has changed from the device plugin to DRA, or back. It marks the slave pods of the old kind.
//
// The caller passes the previous result as stillOffered. That is the last time that the DRA driver ran while the slave pods were valid,
// or zero if it did not run at that check. No pod is marked within restartTime of that time. So:
//   - A change to DRA takes effect at the next check, if the device plugin was stopped first.
//   - A change back takes effect after restartTime, or at the first check of a new daemon.
func (p *Pool) verifyKind(ctx context.Context, slaves map[string]Slave, stillOffered time.Time) time.Time {
	if len(slaves) == 0 {
		return time.Time{}
	}
	driverRuns := p.dra.DriverRuns()
	var others []string
	for name, s := range slaves {
		if s.Ended == "" && (s.DeviceClass != "") != driverRuns {
			others = append(others, name)
		}
	}
	if len(others) == 0 && driverRuns {
		return time.Now()
	} else if len(others) == 0 {
		return time.Time{}
	}
	_, usesDRA, err := p.detect(ctx)
	if errors.Is(err, errBothKinds) {
		return time.Now()
	}
	if err == nil && usesDRA == driverRuns && time.Since(stillOffered) > restartTime {
		for _, name := range others {
			p.cache.end(name, "the node has changed between the device plugin and DRA")
		}
	}
	return stillOffered
}
