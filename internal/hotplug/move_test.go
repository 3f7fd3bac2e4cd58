package hotplug

import (
	"context"
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// forceMove starts a move that has to wait for a holder.
func (s scene) forceMove(t *testing.T, to target.Target, holder proc) *call {
	s.holder(holder)
	s.change(func() { s.mayKill[s.gpu.UUID] = true })
	req := moveFrom(s.c, to)
	req.Force = true
	return inBackground(t, func(ctx context.Context) (api.Result, error) { return s.m.Move(ctx, req) })
}

func TestAMove(t *testing.T) {
	withTerms(t, "keeps the slave pod and the lease", api.AttachRequest{TTL: span(time.Hour)}, func(t *testing.T, s scene) {
		before, to, creates := s.list()[0], s.newPod("b"), s.creates
		s.wait(time.Minute)
		after := s.done(s.m.Move(t.Context(), moveFrom(s.c, to)))[0]
		if after.Pod != "b" || after.ID == before.ID || after.SlavePod != before.SlavePod || !after.ExpiresAt.Equal(before.ExpiresAt) {
			t.Errorf("%+v became %+v", before, after)
		}
		s.expect("only the second has it", func() bool {
			return s.running(to).opens(s.gpu) && len(s.running(s.c).rules) == 0 && !s.running(s.c).files && len(s.list()) == 1 && s.creates == creates
		})
	})
	for name, tc := range map[string]struct {
		hinder func(scene, target.Target)
		kind   api.Kind
		text   string
	}{
		"a holder":                    {func(s scene, _ target.Target) { s.hold(s.c, s.gpu, proc{}) }, api.ErrBusy, "nothing was moved"},
		"a holder at the last moment": {func(s scene, _ target.Target) { s.opensAtRevoke = true }, api.ErrBusy, "nothing was moved"},
		"a stopped container":         {func(s scene, to target.Target) { s.stop(to) }, api.ErrNotFound, "is not running"},
		"a container that blocks":     {func(s scene, to target.Target) { s.running(to).blocked = true }, api.ErrUnsupported, "nothing was moved"},
		"a refused patch":             {func(s scene, _ target.Target) { s.unpatchable = true }, api.ErrDenied, "cannot be patched"},
		"systemd":                     {func(s scene, _ target.Target) { s.down[systemd] = true }, api.ErrUnavailable, "nothing was moved"},
	} {
		running(t, "loses nothing to "+name, func(t *testing.T, s scene) {
			before, to := s.list()[0], s.newPod("b")
			s.change(func() { tc.hinder(s, to) })
			_, err := s.m.Move(t.Context(), moveFrom(s.c, to))
			wantError(t, err, tc.kind, tc.text)
			s.expect("the first still has it", func() bool {
				return s.open() && len(s.list()) == 1 && s.list()[0] == before && s.slaveList()[0].Target == s.c
			})
		})
	}
	running(t, "needs two containers and a GPU", func(t *testing.T, s scene) {
		_, err := s.m.Move(t.Context(), moveFrom(s.c, s.c))
		wantError(t, err, api.ErrInvalid, "two different containers")
		_, err = s.m.Move(t.Context(), moveFrom(s.newPod("b"), s.c))
		wantError(t, err, api.ErrNotFound, "no hot-plugged GPU to move")
	})
	running(t, "by force goes on when its caller leaves", func(t *testing.T, s scene) {
		to := s.newPod("b")
		s.forceMove(t, to, proc{ignoresTerm: true}).cancel()
		s.wait(defaultGrace - time.Second)
		s.expect("neither can open it", func() bool { return !s.open() && !s.running(to).opens(s.gpu) && s.held() })
		s.wait(2 * time.Second)
		s.expect("the second has it", func() bool { return s.running(to).opens(s.gpu) && len(s.list()) == 1 })
	})
	running(t, "is called off for a holder that will not die", func(t *testing.T, s scene) {
		c := s.forceMove(t, s.newPod("b"), proc{unkillable: true})
		s.wait(defaultGrace + ledger.KillTimeout + 2*time.Second)
		wantError(t, c.err, api.ErrBusy, "nothing was moved")
		s.expect("the first has it again", func() bool { return s.open() && len(s.list()) == 1 })
	})
	running(t, "that failed with a holder at its end gives way to force", func(t *testing.T, s scene) {
		to := s.newPod("b")
		s.change(func() { s.running(to).opensAtGrant, s.running(to).blocked, s.mayKill[s.gpu.UUID] = true, true, true })
		_, err := s.m.Move(t.Context(), moveFrom(s.c, to))
		wantError(t, err, api.ErrUnsupported, "nothing was moved")
		s.expect("neither can open it", func() bool { return !s.open() && s.held() })
		s.done(s.m.Detach(t.Context(), api.DetachRequest{All: true, Force: true, Grace: span(0)}))
		s.expect("the scheduler has it", func() bool { return len(s.list())+len(s.slaves) == 0 })
	})
	running(t, "gives way to a detach", func(t *testing.T, s scene) {
		c := s.forceMove(t, s.newPod("b"), proc{ignoresTerm: true})
		s.done(s.m.Detach(t.Context(), api.DetachRequest{All: true, Force: true, Grace: span(0)}))
		s.wait(time.Second)
		wantError(t, c.err, api.ErrUnavailable, "nothing was moved")
		s.expect("the scheduler has it", s.empty)
	})
}

// Only the phase Revoking has a time limit, so waiting in a later one would never end if the holder cannot be killed.
func TestADetachDoesNotWaitForTheHolderOfAReleasedGPU(t *testing.T) {
	a := ledger.Attachment{Revocation: ledger.Revocation{OnBusy: ledger.Kill}}
	a.GPU.UUID = "GPU-0"
	for _, a.Phase = range []ledger.Phase{ledger.Revoking, ledger.Releasing} {
		if got := isBeingKilled(a, []api.Process{{GPU: "GPU-0"}}); got != (a.Phase == ledger.Revoking) {
			t.Errorf("%s: got %v", a.Phase, got)
		}
	}
}
