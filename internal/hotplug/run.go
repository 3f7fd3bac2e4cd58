package hotplug

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const (
	// auditInterval is how often containers are checked for drift, which nothing announces.
	auditInterval = 15 * time.Second

	firstRetry = 250 * time.Millisecond
	lastRetry  = 4 * time.Second
)

// Run keeps every container in step with the ledger until ctx ends. It leaves workloads as they are when it stops.
func (m *Manager) Run(ctx context.Context) {
	var workers sync.WaitGroup
	defer workers.Wait()
	tended := map[target.Target]*worker{}
	audit := time.NewTicker(auditInterval)
	defer audit.Stop()
	for {
		changed := m.parts.Pool.Changed()
		targets := m.targets(ctx)
		for t, w := range tended {
			if !slices.Contains(targets, t) {
				close(w.wake)
				delete(tended, t)
			}
		}
		for _, t := range targets {
			now := m.situationOf(ctx, t)
			if w := tended[t]; w == nil {
				w = &worker{wake: make(chan struct{}, 1), woken: now}
				tended[t] = w
				workers.Go(func() { m.tend(ctx, t, w.wake) })
			} else if !reflect.DeepEqual(now, w.woken) {
				w.woken = now
				nudge(w.wake)
			}
		}
		m.endRebuild(ctx)
		nudge(m.turned)

		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-m.kick:
		case <-audit.C:
			m.tidy(ctx)
			for _, w := range tended {
				nudge(w.wake)
			}
		}
	}
}

// worker tends one container.
type worker struct {
	wake  chan struct{}
	woken situation
}

// situation is what can give a container's worker cause to look, so that work on one container does not wake all.
type situation struct {
	attachments attachments
	grant       *ledger.Grant
	// slaves is nil while they are not known.
	slaves map[string]reserve.Slave
}

func (m *Manager) situationOf(ctx context.Context, t target.Target) situation {
	s := situation{attachments: m.within([]target.Target{t}), grant: m.grantOf(t)}
	slaves, _ := m.parts.Pool.Slaves(ctx)
	s.slaves = maps.Clone(slaves)
	maps.DeleteFunc(s.slaves, func(name string, slave reserve.Slave) bool {
		return slave.Target != t && !slices.ContainsFunc(s.attachments, func(a ledger.Attachment) bool { return a.SlavePod == name })
	})
	return s
}

// tidy drops old receipts, places and notes, and catches up after a failed write of the ledger.
func (m *Manager) tidy(ctx context.Context) {
	expired := func(r ledger.Receipt) bool { return time.Since(r.At) > receiptAge }
	if slices.ContainsFunc(m.parts.Ledger.View().Receipts, expired) {
		m.parts.Ledger.Note(func(s *ledger.State) { s.Receipts = slices.DeleteFunc(s.Receipts, expired) })
	}
	m.tidyQueue()
	if err := m.parts.Ledger.Flush(); err != nil {
		m.parts.Log.Error("the ledger on disk is out of date", "error", err)
	}
	targets := m.targets(ctx)
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.notes, func(t target.Target, _ note) bool { return !slices.Contains(targets, t) })
}

func nudge(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// targets returns the containers that the ledger or a slave pod names.
func (m *Manager) targets(ctx context.Context) []target.Target {
	slaves, _ := m.parts.Pool.Slaves(ctx) // while they are unknown, the ledger is all there is
	targets := m.all().targets()
	for _, slave := range m.strays(slaves) {
		targets = append(targets, slave.Target)
	}
	for _, grant := range m.parts.Ledger.View().Grants {
		targets = append(targets, grant.Target)
	}
	return sorted(targets)
}

// tend converges one container whenever there is cause, until wake is closed.
func (m *Manager) tend(ctx context.Context, t target.Target, wake <-chan struct{}) {
	var audited time.Time
	for retry := time.Duration(0); ; {
		p := m.newPass(t)
		p.tending = true
		if p.audit = time.Since(audited) > auditInterval/2; p.audit {
			audited = time.Now()
		}
		if err := p.lockAndConverge(ctx); err != nil {
			p.err = err
		}
		if p.err == nil {
			retry = 0
		} else {
			retry = min(max(2*retry, firstRetry), lastRetry)
			p.lookAgainIn(retry)
		}
		if !p.await(ctx, wake) {
			return
		}
	}
}

func (p *pass) lockAndConverge(ctx context.Context) error {
	return p.withContainers(ctx, []target.Target{p.target}, func() error {
		p.converge(ctx)
		return nil
	})
}

// await waits for a cause to look again, and reports false when the work is over.
func (p *pass) await(ctx context.Context, wake <-chan struct{}) bool {
	var watching sync.WaitGroup
	defer watching.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	var due <-chan time.Time
	exited := make(chan struct{})
	if p.again > 0 {
		due = time.After(p.again)
	}
	if ref, known := p.ref(); known && p.stopped == nil && len(p.mine(ledger.Attached)) > 0 {
		watching.Go(func() {
			if p.parts.Processes.Wait(ctx, ref) == nil {
				close(exited)
			}
		})
	}
	select {
	case <-ctx.Done():
		return false
	case _, open := <-wake:
		return open
	case <-due:
	case <-exited:
	}
	return true
}
