package reserve

import (
	"context"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/reserve/dra"
)

// A slave pod can keep running although the scheduler no longer counts its GPUs. This file marks such a pod as ended,
// so that its GPUs are revoked and reserved again like those of a deleted one.

// verifyInterval is the time between two checks of what offers the node's GPUs. They call neither the kubelet nor the API server
// unless that has changed.
const verifyInterval = 2 * time.Second

func (p *Pool) verifySlaves(ctx context.Context) {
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
			p.verifyKind(ctx, slaves)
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

// verifyKind notices that the node has changed from the device plugin to DRA, or back.
func (p *Pool) verifyKind(ctx context.Context, slaves map[string]Slave) {
	if len(slaves) == 0 {
		return
	}
	driverRuns := p.dra.DriverRuns()
	var others []string
	for name, s := range slaves {
		if s.Ended == "" && (s.DeviceClass != "") != driverRuns {
			others = append(others, name)
		}
	}
	if len(others) == 0 {
		return
	}
	if _, usesDRA, err := p.detect(ctx); err != nil || usesDRA != driverRuns {
		return
	}
	reason := "the node now uses the device plugin"
	if driverRuns {
		reason = "the node now uses DRA"
	}
	for _, name := range others {
		p.cache.end(name, reason)
	}
}
