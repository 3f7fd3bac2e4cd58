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
	// restartTime is how long the device plugin or the DRA driver may be away from a node that runs both, before the other one counts.
	restartTime = time.Minute
)

func (p *Pool) verifySlaves(ctx context.Context) {
	var stillOffered time.Time
	for tick := time.Tick(verifyInterval); ctx.Err() == nil; {
		claimsChanged := p.dra.ClaimsChanged()
		slaves, _ := p.Slaves(ctx) // while they are unknown, there is nothing to mark
		for _, s := range slaves {
			p.verifyClaim(ctx, s)
		}
		select {
		case <-ctx.Done():
		case <-claimsChanged:
		case <-tick:
			stillOffered = p.verifyKind(ctx, slaves, stillOffered)
		}
	}
}

// verifyClaim notices a claim that has gone, which takes removing its finalizer unless it is still pending.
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

// verifyKind notices that the node has changed from the device plugin to DRA, or back. It gets and returns stillOffered,
// which is when the slave pods' own kind was last seen while the DRA driver ran. A proper move to DRA never has such a moment.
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
