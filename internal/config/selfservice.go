package config

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

const (
	namespacesKey   = "self_service.namespaces"
	podCapKey       = "self_service.max_gpus_per_pod"
	namespaceCapKey = "self_service.max_gpus_per_namespace_per_node"

	maxCap = 1024
)

// SelfService says whose annotations are served, and within which limits.
type SelfService struct {
	// A namespace is allowed if Namespaces has it or NamespaceSelector matches its labels.
	Namespaces        []string
	NamespaceSelector string

	MaxPerPod, MaxPerNamespace int
	// For these three, zero means no lease, no limit on leases and no idle limit.
	DefaultTTL, MaxTTL, DefaultIdle time.Duration
	DefaultIdlePolicy               api.IdlePolicy
	// Patience is how long a request may block later requests in the queue.
	Patience time.Duration
	// Resource may be empty on a node that advertises only one GPU resource.
	Resource string
}

// On reports whether any namespace may be allowed.
func (s SelfService) On() bool { return len(s.Namespaces) > 0 || s.NamespaceSelector != "" }

func selfServiceDefaults() SelfService {
	return SelfService{
		MaxPerPod: 2, MaxPerNamespace: 4, DefaultTTL: 8 * time.Hour, MaxTTL: 24 * time.Hour,
		DefaultIdlePolicy: api.IdleUnheld, Patience: 5 * time.Minute,
	}
}

func (s *SelfService) settings() []setting {
	return []setting{
		{namespacesKey, strings.Join(s.Namespaces, ","), namespaces(&s.Namespaces), "`names` of the namespaces whose pods may request GPUs by annotation, separated by commas"},
		{"self_service.namespace_selector", s.NamespaceSelector, selector(&s.NamespaceSelector), "label `selector` for additional namespaces whose pods may request GPUs"},
		{podCapKey, strconv.Itoa(s.MaxPerPod), gpuCap(&s.MaxPerPod), "maximum `count` of hot-plugged GPUs that a pod may request"},
		{namespaceCapKey, strconv.Itoa(s.MaxPerNamespace), gpuCap(&s.MaxPerNamespace), "maximum `count` of a namespace's hot-plugged GPUs on this node; further requests wait"},
		{"self_service.default_ttl", s.DefaultTTL.String(), duration(&s.DefaultTTL), "`duration` of a lease if the pod does not set one; 0 for no lease"},
		{"self_service.max_ttl", s.MaxTTL.String(), duration(&s.MaxTTL), "maximum `duration` of a lease; 0 for no limit"},
		{"self_service.default_idle", s.DefaultIdle.String(), duration(&s.DefaultIdle), "idle `duration` after which a GPU is taken back, if the pod does not set one; 0 for never"},
		{"self_service.default_idle_policy", string(s.DefaultIdlePolicy), idlePolicy(&s.DefaultIdlePolicy), "idle `policy` if the pod does not set one: unheld or compute"},
		{"self_service.queue_patience", s.Patience.String(), duration(&s.Patience), "`duration` for which a waiting request blocks later requests"},
		{"self_service.resource", s.Resource, resourceName(&s.Resource), "`name` of the resource that annotation requests get (default: the node's only GPU resource)"},
	}
}

func namespaces(dst *[]string) setter {
	return func(text string) error {
		*dst = nil
		if text == "" {
			return nil
		}
		for name := range strings.SplitSeq(text, ",") {
			switch name = strings.TrimSpace(name); {
			case len(validation.IsDNS1123Label(name)) > 0:
				return fmt.Errorf("%.80q is not a namespace's name: write it as kubectl shows it, or choose by label with namespace_selector", name)
			case name == kube.SlaveNamespace || name == kube.SystemNamespace:
				return fmt.Errorf("%q is gpuhotplug's own namespace: name the namespaces of the pods that need GPUs", name)
			}
			*dst = append(*dst, name)
		}
		return nil
	}
}

func selector(dst *string) setter {
	return func(text string) error {
		if _, err := labels.Parse(text); err != nil {
			return fmt.Errorf(`%.80q is not a label selector: write it as for kubectl -l, like "team=research"`, text)
		}
		*dst = strings.TrimSpace(text) // A blank selector would match every namespace.
		return nil
	}
}

func gpuCap(dst *int) setter {
	return func(text string) (err error) {
		if *dst, err = strconv.Atoi(text); err != nil || *dst < 1 || *dst > maxCap {
			return fmt.Errorf("%.80q is not a count of GPUs: give 1 to %d", text, maxCap)
		}
		return nil
	}
}

func duration(dst *time.Duration) setter {
	return func(text string) (err error) {
		if *dst, err = api.ParseDuration(text); err != nil || *dst != 0 && (*dst < target.ShortestTerm || *dst > target.LongestTerm) {
			return fmt.Errorf(`%.80q is not a duration from a second to a year: write it like "15m" or "48h"`, text)
		}
		return nil
	}
}

func idlePolicy(dst *api.IdlePolicy) setter {
	return func(text string) error {
		if *dst = api.IdlePolicy(text); *dst != api.IdleUnheld && *dst != api.IdleCompute {
			return fmt.Errorf("%.80q is not an idle policy: use %s or %s", text, api.IdleUnheld, api.IdleCompute)
		}
		return nil
	}
}

func resourceName(dst *string) setter {
	return func(text string) error {
		if text != "" && (!strings.HasPrefix(text, "nvidia.com/") || len(validation.IsQualifiedName(text)) > 0) {
			return fmt.Errorf(`%.80q is not one of NVIDIA's resources: write it like "nvidia.com/mig-1g.10gb"`, text)
		}
		*dst = text
		return nil
	}
}
