package reserve

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
)

// isForeign reports whether a slave pod's annotation names another node.
func isForeign(pod *corev1.Pod, node string) bool {
	owner := pod.Annotations[kube.NodeKey]
	return owner != "" && owner != node
}

// ownSlave returns a slave pod, or the zero value if it does not exist or belongs to another node.
// The ledger on a cloned disk names the slave pods of another node, which we must not delete.
func (p *Pool) ownSlave(ctx context.Context, client *kube.Client, name string) (Slave, error) {
	if slaves, _, _ := p.cache.read(); slaves[name].Name != "" {
		return slaves[name], nil
	}
	var pod corev1.Pod
	if err := client.Get(ctx, slavesPath+kube.Path(name), &pod); kube.IsPodNotFound(err, name) {
		return Slave{}, nil
	} else if err != nil || pod.Name != name {
		return Slave{}, kube.Unexpected(err)
	} else if isForeign(&pod, client.Node()) {
		return Slave{}, nil
	}
	return describe(&pod, Slave{}, time.Now()), nil
}
