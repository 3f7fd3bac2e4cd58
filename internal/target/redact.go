package target

import (
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// WithoutSlavePods returns a copy that a tenant may read. A slave pod that was moved or reused is named after another tenant's pod.
func WithoutSlavePods(list []api.Attachment) []api.Attachment {
	list = slices.Clone(list)
	for i := range list {
		list[i].SlavePod = ""
	}
	return list
}
