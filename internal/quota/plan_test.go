package quota

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

func in(namespace, pod string) target.Target {
	return target.Target{Namespace: namespace, Pod: pod, PodUID: pod + "-uid", Container: "main"}
}

func attachment(id, pod string, phase ledger.Phase, edits ...func(*ledger.Attachment)) ledger.Attachment {
	a := ledger.Attachment{ID: id, Target: in("ml", pod), Phase: phase, Request: "for-" + pod, SlavePod: "slave"}
	for _, edit := range edits {
		edit(&a)
	}
	return a
}

func request(pod string, count int) Request {
	return Request{ID: "for-" + pod, Target: in("ml", pod), Count: count, Source: api.SourceSocket}
}

func object(name, id, pod string) *gpuattachment.GPUAttachment {
	return &gpuattachment.GPUAttachment{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Status: gpuattachment.Status{ID: id},
		Spec: gpuattachment.Spec{PodName: pod, PodUID: pod + "-uid", Container: "main", Source: api.SourceSocket},
	}
}

func TestWhichObjectStandsForWhichGPU(t *testing.T) {
	moving := func(a *ledger.Attachment) { a.Revocation.Reason = ledger.Moving }
	fromA := func(a *ledger.Attachment) { a.From = "a" }
	type objects = []*gpuattachment.GPUAttachment
	for name, test := range map[string]struct {
		attachments ledger.Attachments
		requests    []Request
		objects     objects
		want        string
	}{
		"a GPU counts until no process holds it": {
			attachments: ledger.Attachments{attachment("a", "p", ledger.Revoking), attachment("b", "p", ledger.Releasing)},
			objects:     objects{object("y", "b", "p"), object("x", "a", "p")}, want: "p revoking x, surplus y",
		},
		"a request waits for what it has not been admitted for": {
			attachments: ledger.Attachments{attachment("a", "p", ledger.Reserving)}, requests: []Request{request("p", 1), request("q", 2)},
			objects: objects{object("x", "", "q"), object("y", "", "p")}, want: "p reserving y, q waiting x, q waiting none",
		},
		"a request that has been served counts once": {
			attachments: ledger.Attachments{attachment("a", "p", ledger.Attached)}, requests: []Request{request("p", 1)}, want: "p attached none",
		},
		"a request that has not acquired its objects needs none": {attachments: ledger.Attachments{attachment("a", "p", ledger.Reserving)}},
		"an attachment gets a spare object before a request does": {
			attachments: ledger.Attachments{attachment("a", "old", ledger.Attached)}, requests: []Request{request("new", 1)},
			objects: objects{object("x", "gone", "gone")}, want: "old attached x, new waiting none",
		},
		"a move within the namespace needs one object": {
			attachments: ledger.Attachments{attachment("a", "p", ledger.Releasing, moving), attachment("b", "q", ledger.Granting, fromA)},
			objects:     objects{object("x", "a", "p")}, want: "p revoking x",
		},
		"the destination of a complete move gets that object": {
			attachments: ledger.Attachments{attachment("a", "p", ledger.Releasing), attachment("b", "q", ledger.Attached)},
			objects:     objects{object("x", "a", "p")}, want: "q attached x",
		},
		"a move from another namespace needs its own": {
			attachments: ledger.Attachments{
				attachment("a", "p", ledger.Releasing, moving, func(a *ledger.Attachment) { a.Target.Namespace = "other" }), attachment("b", "q", ledger.Reserving, fromA),
			},
			want: "q reserving none",
		},
	} {
		gpus, surplus := match(wanted("ml", test.attachments, test.requests, 0), test.objects)
		var got []string
		for _, g := range gpus {
			object := "none"
			if g.object != nil {
				object = g.object.Name
			}
			got = append(got, fmt.Sprint(g.spec.PodName, " ", g.status.State, " ", object))
		}
		for _, o := range surplus {
			got = append(got, "surplus "+o.Name)
		}
		if got := strings.Join(got, ", "); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestALateEventNeitherUndoesAWriteNorBringsAnObjectBack(t *testing.T) {
	version := func(resourceVersion, pod string) *gpuattachment.GPUAttachment {
		o := object("x", "", pod)
		o.UID, o.Namespace, o.ResourceVersion = "uid", "ml", resourceVersion
		return o
	}
	cache := newObjectCache()
	cache.replace(nil)
	cache.store(version("10", "new"))
	cache.store(version("9", "old"))
	if got := cache.in("ml"); len(got) != 1 || got[0].Spec.PodName != "new" {
		t.Fatalf("the cache has %+v", got)
	}
	cache.forget(version("10", "new"))
	cache.store(version("10", "new"))
	cache.replace([]gpuattachment.GPUAttachment{*version("10", "new")})
	if got := cache.in("ml"); len(got) != 0 {
		t.Fatalf("the cache has %+v", got)
	}
}
