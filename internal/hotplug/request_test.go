package hotplug

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve"
)

func wantError(t *testing.T, err error, kind api.Kind, text string) {
	t.Helper()
	if err == nil || api.AsError(err).Kind != kind || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want kind %s with %q", err, kind, text)
	}
}

func TestAttachRefuses(t *testing.T) {
	d := newDaemon(t)
	d.attach(d.createPod(pod{name: "nb"}).target("main"), 1, false)
	d.createPod(pod{name: "job", own: d.gpus[2:]})
	d.createPod(pod{name: "two", containers: []string{"main", "side"}})
	d.createPod(pod{name: "going", terminating: true})
	d.stop(d.createPod(pod{name: "done", done: []string{"main"}}).target("main"))
	d.stop(d.createPod(pod{name: "crashed"}).target("main"))
	before := d.list()
	for _, tc := range []struct {
		req  api.AttachRequest
		kind api.Kind
		text string
	}{
		{api.AttachRequest{}, api.ErrInvalid, "pod is missing"},
		{api.AttachRequest{Pod: "nb", Count: new(0)}, api.ErrInvalid, "count is 0"},
		{api.AttachRequest{Pod: "nb", Count: new(-1)}, api.ErrInvalid, "count is -1"},
		{api.AttachRequest{Pod: "nb", Count: new(maxGPUs + 1)}, api.ErrInvalid, "1 to 1024"},
		{api.AttachRequest{Pod: "../nodes/x"}, api.ErrInvalid, "not a valid pod name"},
		{api.AttachRequest{Pod: "nb", Container: "a,b=c"}, api.ErrInvalid, "not a valid container name"},
		{api.AttachRequest{Pod: "nb", RequestID: "a\x1b[2J"}, api.ErrInvalid, "requestID"},
		{api.AttachRequest{Pod: "two"}, api.ErrInvalid, "(main, side)"},
		{api.AttachRequest{Pod: "nb", GPUs: []string{}}, api.ErrInvalid, "gpus has 0 entries"},
		{api.AttachRequest{Pod: "nb", GPUs: []string{"1"}, Count: new(1)}, api.ErrInvalid, "takes no count"},
		{api.AttachRequest{Pod: "nb", GPUs: []string{"1", "11:00.0"}}, api.ErrInvalid, "named twice"},
		{api.AttachRequest{Pod: "nb", GPUs: []string{"gpu-aa"}}, api.ErrInvalid, "fits several"},
		{api.AttachRequest{Pod: "nb", GPUs: []string{"4"}}, api.ErrNotFound, "has no GPU"},
		{api.AttachRequest{Pod: "nb", GPUs: []string{"1", "2"}}, api.ErrInsufficient, "is not free (ml/job has 1)"},
		{api.AttachRequest{Pod: "nb", Resource: "nvidia.com/other"}, api.ErrInvalid, "choose one of nvidia.com/gpu"},
		{api.AttachRequest{Pod: "nb", DeviceClass: "../secrets"}, api.ErrInvalid, `"../secrets" is not the name of a DeviceClass`},
		{api.AttachRequest{Pod: "nb", DeviceClass: "*"}, api.ErrInvalid, `"*" is not the name of a DeviceClass`},
		{api.AttachRequest{Pod: "nb", DeviceClass: evenClass}, api.ErrUnsupported, "uses the device plugin"},
		{api.AttachRequest{Pod: "nb", DeviceClass: evenClass, Wait: *span(time.Hour)}, api.ErrUnsupported, "has no DeviceClasses"},
		{api.AttachRequest{Pod: "nobody"}, api.ErrNotFound, "does not exist"},
		{api.AttachRequest{Pod: "nb", PodUID: "stale"}, api.ErrNotFound, "another pod has its name"},
		{api.AttachRequest{Pod: "two", Container: "third"}, api.ErrNotFound, "choose one of main, side"},
		{api.AttachRequest{Pod: "going"}, api.ErrNotFound, "being deleted"},
		{api.AttachRequest{Pod: "done"}, api.ErrNotFound, "will not run again"},
		{api.AttachRequest{Pod: "crashed"}, api.ErrNotFound, "is not running"},
		{api.AttachRequest{Pod: "nb", Count: new(2)}, api.ErrInsufficient, "1 of this node's 4 GPUs are free (ml/job has 2, ml/nb has hot-plugged 1)"},
	} {
		t.Run(tc.text, func(t *testing.T) {
			tc.req.Namespace = "ml"
			for _, tc.req.DryRun = range []bool{false, true} {
				_, err := d.m.Attach(t.Context(), tc.req)
				wantError(t, err, tc.kind, tc.text)
			}
			if diff := cmp.Diff(before, d.list()); diff != "" || len(d.slaves) != 1 {
				t.Fatalf("a refusal left %d slave pods and changed the list:\n%s", len(d.slaves), diff)
			}
		})
	}
}

func TestADryRunChangesNothing(t *testing.T) {
	d := newDaemon(t)
	d.createPod(pod{name: "nb"})
	before := string(d.disk)
	result, err := d.m.Attach(t.Context(), api.AttachRequest{Namespace: "ml", Pod: "nb", GPUs: []string{"2"}, DryRun: true})
	if err != nil || len(result.Attachments) != 1 || result.Attachments[0].State != api.StatePlanned || result.Attachments[0].GPU != d.gpus[2].GPU {
		t.Fatalf("got %+v, %v", result, err)
	}
	if string(d.disk) != before || d.creates > 0 || len(d.events) > 0 {
		t.Fatalf("it made %d slave pods, the events %v and the ledger %s", d.creates, d.events, d.disk)
	}
}

func TestAGPUThatDoesNotAnswerBlocksNoOther(t *testing.T) {
	d := newDaemon(t)
	d.hung = 2
	c := d.createPod(pod{name: "nb"}).target("main")
	tooMany := attachTo(c, 3, false)
	for _, tooMany.DryRun = range []bool{false, true} {
		_, err := d.m.Attach(t.Context(), tooMany)
		wantError(t, err, api.ErrUnavailable, "does not answer the driver")
	}
	if got := d.attach(c, 2, true); got[0].GPU.Index+got[1].GPU.Index != 5 || len(d.free()) != 2 {
		t.Fatalf("got %+v with %d left free, want GPUs 2 and 3", got, len(d.free()))
	}
}

func TestDetachRefuses(t *testing.T) {
	d := newDaemon(t)
	c := d.createPod(pod{name: "nb", own: d.gpus[3:]}).target("main")
	gang := d.attach(c, 2, true)
	d.hold(c, d.gpu(d.attach(c, 1, false)[0].GPU.UUID), proc{})
	before := d.list()
	gpus := func(names ...string) api.DetachRequest {
		return api.DetachRequest{Namespace: "ml", Pod: "nb", GPUs: append([]string{}, names...)}
	}
	for _, tc := range []struct {
		req  api.DetachRequest
		kind api.Kind
		text string
	}{
		{api.DetachRequest{}, api.ErrInvalid, "nothing is named"},
		{api.DetachRequest{All: true, Namespace: "ml"}, api.ErrInvalid, "whole node"},
		{api.DetachRequest{IDs: []string{}}, api.ErrInvalid, "ids is empty"},
		{api.DetachRequest{IDs: []string{"x"}, Pod: "nb"}, api.ErrInvalid, "by themselves"},
		{api.DetachRequest{All: true, Grace: new(api.Duration(-time.Second))}, api.ErrInvalid, "grace is -1s"},
		{gpus(), api.ErrInvalid, "gpus is empty"},
		{gpus(""), api.ErrInvalid, "names no GPU"},
		{gpus("GPU-aa"), api.ErrInvalid, "fits several"},
		{gpus("0"), api.ErrInvalid, "part of a gang"},
		{api.DetachRequest{IDs: []string{gang[1].ID}}, api.ErrInvalid, "part of a gang"},
		{gpus("3"), api.ErrNotFound, "started with cannot be detached"},
		{api.DetachRequest{IDs: []string{"x"}}, api.ErrNotFound, "no attachment"},
		{api.DetachRequest{Pod: "nb"}, api.ErrNotFound, "default/nb does not exist"},
		{api.DetachRequest{Namespace: "ml", Pod: "nb", PodUID: "stale"}, api.ErrNotFound, "another pod has its name"},
		{api.DetachRequest{Namespace: "ml", Pod: "nb"}, api.ErrBusy, "nothing was detached"},
	} {
		t.Run(tc.text, func(t *testing.T) {
			_, err := d.m.Detach(t.Context(), tc.req)
			wantError(t, err, tc.kind, tc.text)
			if diff := cmp.Diff(before, d.list()); diff != "" {
				t.Fatalf("a refusal changed the list:\n%s", diff)
			}
		})
	}
}

func TestAProcessThatOpensDuringAnUnforcedDetachKeepsTheGPU(t *testing.T) {
	late := 0
	for calls, injected := 0, true; injected; calls++ {
		d := newDaemon(t)
		c := d.createPod(pod{name: "nb"}).target("main")
		d.attach(c, 2, false)
		var err error
		injected, _ = d.withFault(fault{kind: interruption, after: calls, interrupt: func() { d.hold(c, d.gpus[1], proc{}) }}, func() {
			_, err = d.m.Detach(t.Context(), api.DetachRequest{All: true})
		})
		if held := len(d.procs) > 0; held != errors.Is(err, api.ErrBusy) || held != d.running(c).opens(d.gpus[0]) || held != d.running(c).opens(d.gpus[1]) {
			t.Fatalf("opened before call %d: held %v, error %v, attachments %+v", calls, held, err, d.list())
		}
		if err != nil && strings.Contains(err.Error(), "stays attached") {
			late++
		}
	}
	if late == 0 {
		t.Fatal("no process got in between the first check and the revoke")
	}
}

func TestARequestHappensOnce(t *testing.T) {
	d := newDaemon(t)
	c := d.createPod(pod{name: "nb"}).target("main")
	attach, detach := attachTo(c, 1, false), api.DetachRequest{All: true, RequestID: "out"}
	attach.RequestID = "in"
	first, err := d.m.Attach(t.Context(), attach)
	if err != nil {
		t.Fatal(err)
	}
	d.restart()
	if again, err := d.m.Attach(t.Context(), attach); err != nil || !cmp.Equal(again, first) || len(d.slaves) != 1 {
		t.Fatalf("the retry gave %+v, %v; want %+v", again, err, first)
	}
	if _, err := d.m.Detach(t.Context(), detach); err != nil {
		t.Fatal(err)
	}
	if late, err := d.m.Attach(t.Context(), attach); err != nil || late.Attachments[0].State != api.StateDetached || len(d.slaves) != 0 {
		t.Fatalf("a retry after the detach gave %+v, %v; want the old attachment, detached", late, err)
	}
	d.attach(c, 1, false)
	if _, err := d.m.Detach(t.Context(), detach); err != nil || len(d.list()) != 1 {
		t.Fatalf("a repeated detach took a newer GPU (error %v)", err)
	}
	attach.Count = new(2)
	_, err = d.m.Attach(t.Context(), attach)
	wantError(t, err, api.ErrInvalid, "used for another request")
}

func TestAFullDiskStopsGrantsAndNoRevocation(t *testing.T) {
	d := newDaemon(t)
	c := d.createPod(pod{name: "nb"}).target("main")
	d.attach(c, 2, false)
	d.down[disk] = true
	if _, err := d.m.Attach(t.Context(), attachTo(c, 1, false)); err == nil || len(d.slaves) != 2 || d.running(c).opens(d.gpus[2]) {
		t.Fatalf("attach gave %v, and left %d slave pods", err, len(d.slaves))
	}
	_, err := d.m.Detach(t.Context(), api.DetachRequest{Namespace: "ml", Pod: "nb", GPUs: []string{"1"}})
	if wantError(t, err, api.ErrUnavailable, "could not be recorded"); len(d.slaves) != 1 || d.running(c).opens(d.gpus[1]) {
		t.Fatalf("the detach left %d slave pods", len(d.slaves))
	}
	d.forceDelete(d.slaveList()[0])
	if d.reconcileAll(); d.running(c).opens(d.gpus[0]) {
		t.Fatal("a full disk kept a GPU that lost its reservation from being revoked")
	}
}

func TestADetachDoesNotSucceedPastAnOrphanedSlavePod(t *testing.T) {
	d := newDaemon(t)
	c := d.createPod(pod{name: "nb"}).target("main")
	d.reconcileAll()
	if _, err := d.CreateSlaves(t.Context(), reserve.Spec{Target: c}, 1, 1); err != nil {
		t.Fatal(err)
	}
	d.down[driver] = true
	_, err := d.m.Detach(t.Context(), api.DetachRequest{All: true})
	wantError(t, err, api.ErrUnavailable, "not in the ledger")
	d.deletePod("nb")
	if _, err := d.m.Detach(t.Context(), api.DetachRequest{All: true}); err != nil || len(d.slaves) > 0 {
		t.Fatalf("with the pod gone: error %v, %d slave pods", err, len(d.slaves))
	}
}

func TestAContainerKeepsItsDriverFilesWhileItsLostRecordCannotBeRebuilt(t *testing.T) {
	d := newDaemon(t)
	c := d.createPod(pod{name: "nb"}).target("main")
	d.attach(c, 1, false)
	d.disk, d.down[driver] = nil, true
	d.restart()
	if d.reconcileAll(); len(d.m.attachments()) > 0 || !d.running(c).filesWhole {
		t.Fatalf("with the driver down: attachments %v, files %v", d.m.attachments(), d.running(c).filesWhole)
	}
}

func TestAPrivilegedContainerGetsAWarningAndKeepsEverything(t *testing.T) {
	d := newDaemon(t)
	c := d.createPod(pod{name: "root", privileged: true}).target("main")
	attached, attachErr := d.m.Attach(t.Context(), attachTo(c, 1, false))
	d.hold(c, d.gpus[0], proc{})
	detached, detachErr := d.m.Detach(t.Context(), api.DetachRequest{All: true, Force: true})
	if err := errors.Join(attachErr, detachErr); err != nil || len(d.procs) != 1 || len(d.slaves) != 0 {
		t.Fatalf("error %v, %d holders, %d slave pods", err, len(d.procs), len(d.slaves))
	}
	for _, result := range []api.Result{attached, detached} {
		if len(result.Warnings) != 1 || result.Warnings[0].Code != api.WarnNotEnforced {
			t.Errorf("warnings %+v, want %s", result.Warnings, api.WarnNotEnforced)
		}
	}
}

func TestGPUsSaysWhoHasEach(t *testing.T) {
	d := newDaemon(t)
	id := d.attach(d.createPod(pod{name: "nb"}).target("main"), 1, false)[0].ID
	d.createPod(pod{name: "job", own: d.gpus[1:2]})
	d.finishPod(d.createPod(pod{name: "done"}))
	d.finished = reserve.Allocations{{DeviceID: d.gpus[2].UUID, Namespace: "ml", Pod: "done"}}
	d.gpus = append(d.gpus[:3], device.GPU{GPU: api.GPU{Index: 3, Minor: -1}})
	result, err := d.m.GPUs(t.Context())
	var got []string
	for _, g := range result.GPUs {
		got = append(got, fmt.Sprint(g.State, g.Holders))
	}
	want := []string{"attached[{ml nb main " + id + "}]", "allocated[{ml job main }]", "free[]", "unavailable[]"}
	if diff := cmp.Diff(want, got); diff != "" || err != nil {
		t.Fatalf("error %v, and:\n%s", err, diff)
	}
}
