package hotplug

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve/dra"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// runningDRA is running, on a node with DRA. The container has GPU 0.
func runningDRA(t *testing.T, name string, play func(*testing.T, scene)) {
	runningOn(t, name, (*world).switchKind, play)
}

func TestOnANodeWithDRA(t *testing.T) {
	runningDRA(t, "a chosen GPU takes one slave pod", func(t *testing.T, s scene) {
		before, last := s.claimCreates, s.gpus[3].UUID
		result, err := s.m.Attach(t.Context(), api.AttachRequest{Namespace: "ml", Pod: "nb", GPUs: []string{last}})
		s.done(result, err)
		s.expect("one claim named that GPU", func() bool {
			return s.claimCreates == before+1 && len(s.slaves) == 2 && slices.Equal(s.claims[result.Attachments[0].SlavePod].Among, []string{last})
		})
	})
	runningDRA(t, "a request over its quota claims no GPU", func(t *testing.T, s scene) {
		s.change(func() { s.quota = 1 })
		before := s.claimCreates
		_, err := s.m.Attach(t.Context(), attachTo(s.c, 2, false))
		wantError(t, err, api.ErrDenied, "ResourceQuota gpus")
		s.expect("no claim was created", func() bool { return s.claimCreates == before })
	})
	runningDRA(t, "a request whose class has no free GPU holds up no other, and is served soon after a detach", func(t *testing.T, s scene) {
		s.change(func() { s.createPod(pod{name: "job", own: s.gpus[1:3]}) })
		req := attachTo(s.newPod("picky"), 1, false)
		req.DeviceClass = evenClass
		_, err := s.m.Attach(t.Context(), req)
		wantError(t, err, api.ErrInsufficient, evenClass)

		req.Wait = *span(time.Hour)
		picky := inBackground(t, func(ctx context.Context) (api.Result, error) { return s.m.Attach(ctx, req) })
		s.wait(5 * time.Minute) // its attempts are a minute apart by then
		other := s.attach(s.newPod("other"), 1, false)
		s.done(s.m.Detach(t.Context(), api.DetachRequest{IDs: []string{other[0].ID}}))
		s.wait(5 * time.Minute)
		s.expect("it still waits", picky.waits)
		s.done(s.m.Detach(t.Context(), api.DetachRequest{Namespace: "ml", Pod: "nb"}))
		s.wait(time.Second)
		s.expect("it has the detached GPU", func() bool { return picky.served() && picky.result.Attachments[0].GPU.UUID == s.gpu.UUID })
	})
	runningDRA(t, "a freed GPU that is not in the first request's class goes to the next", func(t *testing.T, s scene) {
		s.change(func() {
			s.createPod(pod{name: "job", own: s.gpus[1:3]})
			s.createPod(pod{name: "odd", own: s.gpus[3:]})
		})
		req := attachTo(s.newPod("picky"), 1, false)
		req.DeviceClass, req.Wait = evenClass, *span(time.Hour)
		picky := inBackground(t, func(ctx context.Context) (api.Result, error) { return s.m.Attach(ctx, req) })
		next := s.queueUp(t, "next", 1)
		s.endJob("odd")
		s.wait(15 * time.Second) // the first request makes one attempt
		s.expect("only the next one is served", func() bool { return picky.waits() && next.served() })
	})
	runningDRA(t, "a request does not wait for a preemption", func(t *testing.T, s scene) {
		s.change(func() { s.createPod(pod{name: "job", own: s.gpus[1:], priority: priority(1)}) })
		c := s.ask(t, "urgent", 9, 1, 0)
		s.expect("it has failed without a placeholder", func() bool { return !c.waits() && s.placeholderCreates == 0 })
		wantError(t, c.err, api.ErrInsufficient, "0 of this node's 4 GPUs are free")
	})
	runningDRA(t, "a waiting request gets its placeholder's GPU only once that is prepared", func(t *testing.T, s scene) {
		s.change(func() {
			s.createPod(pod{name: "job", own: s.gpus[1:]})
			s.slow[preparing] = 2 * time.Second
		})
		c := s.queueUp(t, "next", 1)
		s.endJob("job")
		s.expect("it still waits", c.waits)
		s.wait(2 * time.Second)
		s.expect("it has its placeholder", func() bool { return c.served() && s.placeholderCreates == 1 && s.claimCreates == 2 })
	})
	runningDRA(t, "a GPU that cannot be prepared is not granted", func(t *testing.T, s scene) {
		s.change(func() { s.down[preparing] = true })
		to := s.newPod("next")
		_, err := s.m.Attach(t.Context(), attachTo(to, 1, false))
		wantError(t, err, api.ErrUnavailable, "has not prepared")
		s.expect("nothing is left of the request", func() bool { return len(s.openable(to)) == 0 && len(s.slaves) == 1 && len(s.claims) == 1 })
	})
	runningDRA(t, "a detach revokes while the driver is down, and finishes when it is back", func(t *testing.T, s scene) {
		s.change(func() { s.down[draDriver] = true })
		_, err := s.m.Detach(t.Context(), api.DetachRequest{Namespace: "ml", Pod: "nb"})
		wantError(t, err, api.ErrUnavailable, "still has its GPUs")
		s.wait(time.Minute)
		s.expect("the GPU is revoked and still reserved", func() bool { return !s.open() && s.slaveOf(s.gpu) != nil && len(s.list()) == 1 })
		s.change(func() { clear(s.down) })
		s.wait(time.Minute)
		s.expect("nothing is left", func() bool { return s.empty() && len(s.claims) == 0 })
	})
	runningDRA(t, "a claim that is lost during a failed move is replaced", func(t *testing.T, s scene) {
		to, old := s.newPod("b"), s.list()[0].SlavePod
		s.change(func() { s.running(to).opensAtGrant, s.running(to).blocked = true, true })
		_, err := s.m.Move(t.Context(), moveFrom(s.c, to))
		wantError(t, err, api.ErrUnsupported, "nothing was moved")
		s.change(func() { s.deleteClaim(s.slaves[old]) })
		s.wait(time.Minute)
		s.expect("the holder's GPU has a new slave pod", func() bool { return s.held() && s.slaves[old] == nil && s.slaveOf(s.gpu) != nil })
	})
	runningDRA(t, "a lost GPU is reserved again although another is contested", func(_ *testing.T, s scene) {
		contested := s.world.gpu(s.attach(s.c, 1, false)[0].GPU.UUID)
		s.change(func() {
			s.forceDelete(s.slaveOf(s.gpu))
			s.forceDelete(s.slaveOf(contested))
			s.unlisted = contested.UUID
		})
		s.wait(10 * time.Second)
		s.expect("only the first is back", func() bool { return s.open() && !s.running(s.c).opens(contested) })
	})
	for name, queued := range map[string]bool{"": false, ", and a request has a placeholder": true} {
		runningDRA(t, "a gang's lost GPU is reserved again although another of the gang is contested"+name, func(t *testing.T, s scene) {
			gang := s.attach(s.c, 2, true)
			free, contested := s.world.gpu(gang[0].GPU.UUID), s.world.gpu(gang[1].GPU.UUID)
			if queued { // its placeholders have another PriorityClass, so the gang cannot take one over
				var waiter target.Target
				s.change(func() {
					waiter = s.createPod(pod{name: "waiter", priority: target.Priority{FromTarget: true, Class: "low"}}).target("main")
				})
				req := attachTo(waiter, 2, false)
				req.Wait = *span(time.Hour)
				inBackground(t, func(ctx context.Context) (api.Result, error) { return s.m.Attach(ctx, req) })
				s.wait(10 * time.Second)
			}
			s.change(func() {
				s.forceDelete(s.slaveOf(free))
				s.unlisted = contested.UUID
			})
			s.wait(20 * time.Second)
			s.expect("only the first is back", func() bool { return s.running(s.c).opens(free) && !s.running(s.c).opens(contested) })
		})
	}
	for name, event := range map[string]func(scene){
		"its claim has gone":            func(s scene) { s.deleteClaim(s.slaveOf(s.gpu)) },
		"a change to the device plugin": func(s scene) { s.switchKind() },
	} {
		runningDRA(t, "a GPU is reserved again after "+name, func(_ *testing.T, s scene) { s.expectReservedAgain(event) })
	}
	running(t, "a GPU is reserved again after a change from the device plugin", func(_ *testing.T, s scene) {
		s.expectReservedAgain(func(s scene) { s.switchKind() })
	})
}

func (s scene) expectReservedAgain(after func(scene)) {
	old := s.list()[0].SlavePod
	s.change(func() { s.hold(s.c, s.gpu, proc{}); after(s) })
	s.wait(2 * stopTime)
	s.expect("the holder keeps the GPU, under a new slave pod of the node's kind", func() bool {
		now := s.slaveOf(s.gpu)
		return s.open() && s.held() && s.slaves[old] == nil && now != nil && (now.DeviceClass != "") == s.usesDRA
	})
}

func TestTheDeviceClassChoosesTheResource(t *testing.T) {
	for name, tc := range map[string]struct{ class, resource, wantResource, wantClass string }{
		"neither":              {"", "", reserve.Resource, dra.GPUClass},
		"the class of GPUs":    {dra.GPUClass, "", reserve.Resource, dra.GPUClass},
		"the class of MIG":     {dra.MIGClass, "", migResource, dra.MIGClass},
		"a MIG resource":       {"", migResource, migResource, dra.MIGClass},
		"both":                 {evenClass, migResource, migResource, evenClass},
		"a class of one's own": {class: evenClass}, // only the scheduler knows what it selects
	} {
		t.Run(name, func(t *testing.T) {
			d := newDaemon(t)
			d.switchKind()
			d.splitLastGPUs()
			d.mixedMIG = true
			req := attachTo(d.createPod(pod{name: "nb"}).target("main"), 1, false)
			req.DeviceClass, req.Resource = tc.class, tc.resource
			result, err := d.m.Attach(t.Context(), req)
			if tc.wantResource == "" {
				wantError(t, err, api.ErrInvalid, migResource)
				return
			}
			d.done(result, err)
			a := result.Attachments[0]
			if class := d.slaves[a.SlavePod].DeviceClass; a.Resource != tc.wantResource || d.resourceOf(d.gpu(a.GPU.UUID)) != tc.wantResource || class != tc.wantClass {
				t.Errorf("got %s as %s from the class %s", a.GPU.UUID, a.Resource, class)
			}
		})
	}
}

func TestScaleChecksAndUsesItsDeviceClass(t *testing.T) {
	d := newDaemon(t)
	req := scaleTo(d.createPod(pod{name: "nb"}).target("main"), 2)
	req.DeviceClass = reserve.AnyClass
	_, err := d.m.Scale(t.Context(), req)
	wantError(t, err, api.ErrInvalid, "not the name of a DeviceClass")

	req.DeviceClass = evenClass
	_, err = d.m.Scale(t.Context(), req)
	wantError(t, err, api.ErrUnsupported, "uses the device plugin")

	d.switchKind()
	d.done(d.m.Scale(t.Context(), req))
	if got := uuids(d.free()); !slices.Equal(got, []string{d.gpus[1].UUID, d.gpus[3].UUID}) {
		t.Errorf("%v are left, want the GPUs outside the class", got)
	}
}
