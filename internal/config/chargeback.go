package config

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	labelsKey = "chargeback.labels"
	maxLabels = 8
)

// Chargeback configures how use is attributed.
type Chargeback struct {
	// Labels are the keys of the pod labels that are copied into records, metrics and GPUAttachments.
	Labels []string
}

func (c *Chargeback) settings() []setting {
	return []setting{
		{labelsKey, strings.Join(c.Labels, ","), labelKeys(&c.Labels), "`keys` of pod labels to copy into chargeback records, metrics and GPUAttachments, separated by commas"},
	}
}

func labelKeys(dst *[]string) setter {
	return func(text string) error {
		var keys []string
		for key := range strings.SplitSeq(text, ",") {
			switch key = strings.TrimSpace(key); {
			case key == "" || slices.Contains(keys, key):
			case len(validation.IsQualifiedName(key)) > 0:
				return fmt.Errorf(`%.80q is not a label's key: write it like "team" or "example.com/cost-center", without a value`, key)
			case len(keys) == maxLabels:
				return fmt.Errorf("more than %d labels: choose fewer", maxLabels)
			default:
				keys = append(keys, key)
			}
		}
		*dst = keys
		return nil
	}
}
