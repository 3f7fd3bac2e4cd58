package device

import (
	"regexp"
	"strconv"

	"github.com/gpuhotplug/gpuhotplug/api"
)

var wholeGPU = regexp.MustCompile(`^(GPU-[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}|0|[1-9][0-9]{0,3})$`)

// CheckID refuses a device plugin's ID that is not known to mean one whole GPU: a UUID or an index.
func CheckID(id string) error {
	if !wholeGPU.MatchString(id) {
		return api.Errorf(api.ErrUnsupported, "the device plugin offers %.80q, which is not a whole GPU: turn off MIG and GPU sharing on this node", id)
	}
	return nil
}

// Is reports whether a device plugin's ID means g.
func (g GPU) Is(id string) bool {
	return id != "" && id == g.UUID || id == strconv.Itoa(g.Index)
}
