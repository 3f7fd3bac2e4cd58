//go:build bench

package bench

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/gpuattachment"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// quota compares an attach that creates its GPUAttachment under a quota with one that creates none. They take turns.
// For the latter the daemon loses its permission for the objects, since Kubernetes needs 30 s to notice a CRD that comes back.
func (b *bench) quota() {
	const turn, rolePath = 10, "/apis/rbac.authorization.k8s.io/v1/clusterroles/gpuhotplug"
	var role rbacv1.ClusterRole
	b.must(b.API(http.MethodGet, rolePath, nil, &role))
	without := slices.DeleteFunc(slices.Clone(role.Rules), func(r rbacv1.PolicyRule) bool { return r.APIGroups[0] == gpuattachment.Group })
	b.createQuota()
	defer b.Exec("kubectl", "delete", "quota", "gpus")
	sample := func(name string, rules []rbacv1.PolicyRule, objects int) {
		b.awaitObjects(2)
		b.must(b.API(http.MethodPatch, rolePath, map[string]any{"rules": rules}, nil))
		b.Exec("systemctl", "restart", testnode.Daemon)
		b.AwaitReady()
		b.detach(b.attach(b.source, 1, false)) // A new daemon has empty caches.
		for range turn {
			b.awaitObjects(2) // Otherwise the attach would reuse the last one's object.
			if objects == 2 {
				b.probeForObjects()
			}
			var got []api.Attachment
			b.timed(name, func() { got = b.attach(b.source, 1, false) })
			b.awaitQuiet()
			b.awaitObjects(objects)
			b.detach(got)
		}
	}
	for range (b.rounds + turn - 1) / turn {
		sample(attach+noObjects, without, 2)
		sample(attach+underQuota, role.Rules, 3)
	}
}

// probeForObjects makes a request that has to wait. The daemon then looks for the CRD, and so does not in the attach that follows.
func (b *bench) probeForObjects() {
	_, err := b.Client().Attach(b.t.Context(), api.AttachRequest{Pod: b.source.Pod, Count: &b.GPUs, Wait: api.Duration(50 * time.Millisecond)})
	if !errors.Is(err, api.ErrInsufficient) {
		b.t.Fatalf("got %v", err)
	}
}

func (b *bench) createQuota() {
	b.Await("the quota counts the objects", func() error {
		b.Sh(`kubectl delete quota gpus --ignore-not-found; kubectl create quota gpus --hard "$1=100"; sleep 1`, gpuattachment.QuotaKey)
		var quota corev1.ResourceQuota
		if err := b.API(http.MethodGet, "/api/v1/namespaces/default/resourcequotas/gpus", nil, &quota); err != nil || len(quota.Status.Used) == 0 {
			return fmt.Errorf("its status is %+v: %w", quota.Status, err)
		}
		return nil
	})
}

func (b *bench) awaitObjects(want int) {
	b.Await(fmt.Sprint("there are ", want, " GPUAttachments"), func() error {
		var list gpuattachment.List
		if err := b.API(http.MethodGet, gpuattachment.Path(""), nil, &list); err != nil || len(list.Items) != want {
			return fmt.Errorf("there are %d: %w", len(list.Items), err)
		}
		return nil
	})
}
