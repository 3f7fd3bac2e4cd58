package selfservice

import (
	"cmp"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/config"
	"github.com/gpuhotplug/gpuhotplug/internal/selfservice/annotation"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

// checkLimits returns the reason why the settings do not allow the request, or "" if they do.
func checkLimits(r annotation.Request, s config.SelfService) (refusal string) {
	switch {
	case r.Count.Value > s.MaxPerPod:
		return annotation.DescribeRefusal(annotation.GPUs, r.Count.Text, "is over this node's limit of %d for a pod: ask for fewer", s.MaxPerPod)
	case r.Count.Value > s.MaxPerNamespace:
		return annotation.DescribeRefusal(annotation.GPUs, r.Count.Text, "is over this node's limit of %d for a namespace: ask for fewer", s.MaxPerNamespace)
	case exceeds(r.TTL.Or(s.MaxTTL), s.MaxTTL):
		return annotation.DescribeRefusal(annotation.TTL, r.TTL.Text, "is outside this node's limit: ask for more than 0 and at most %v, and renew by changing %s", s.MaxTTL, annotation.RequestID)
	}
	return ""
}

// withSettings returns the request for the manager, with the node's defaults and limits filled in.
func withSettings(r annotation.Request, s config.SelfService) target.AnnotationRequest {
	if !r.WantsGPUs() {
		return target.AnnotationRequest{Target: r.Target}
	}
	ttl := r.TTL.Or(s.DefaultTTL)
	if exceeds(ttl, s.MaxTTL) {
		ttl = s.MaxTTL
	}
	terms := target.Terms{Annotated: true, TTL: api.Duration(ttl), Idle: api.Duration(r.Idle.Or(s.DefaultIdle))}
	if terms.Idle != 0 {
		terms.IdlePolicy = cmp.Or(r.IdlePolicy, s.DefaultIdlePolicy)
	}
	var wait *time.Duration
	if r.Wait.IsSet() {
		wait = &r.Wait.Value
	}
	return target.AnnotationRequest{
		Target: r.Target, Count: r.Count.Value, RequestID: r.ID, Terms: terms, Wait: wait,
		Resource: s.Resource, NamespaceLimit: s.MaxPerNamespace, Patience: s.Patience,
	}
}

// exceeds compares two leases, for which zero means unlimited.
func exceeds(ttl, limit time.Duration) bool { return limit > 0 && (ttl == 0 || ttl > limit) }
