package cli

import (
	"fmt"
	"strings"
)

// splitGPUs reads the values of --gpu. It returns nil only when the flag was not given.
func splitGPUs(values []string) ([]string, error) {
	var gpus []string
	for _, value := range values {
		for gpu := range strings.SplitSeq(value, ",") {
			if gpu = strings.TrimSpace(gpu); gpu == "" {
				return nil, fmt.Errorf("--gpu %q has an empty entry: give a UUID, an index or a PCI bus ID", value)
			}
			gpus = append(gpus, gpu)
		}
	}
	return gpus, nil
}
