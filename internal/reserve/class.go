package reserve

import (
	"cmp"
	"slices"
	"strings"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/reserve/dra"
)

// This file settles which resource and which DeviceClass a request gets.

// migPrefix starts the resource of a MIG device under the device plugin's strategy "mixed".
const migPrefix = vendorPrefix + "mig-"

// AnyClass as a [Spec.DeviceClass] stands for the driver's own class, which excludes no device of the resource.
const AnyClass = "*"

// DeviceClass returns the class from which a slave pod would claim its GPUs, or "" if the node uses the device plugin.
// It makes no call, and relies on what the last successful detection found.
func (p *Pool) DeviceClass(spec Spec) string {
	switch {
	case !p.usesDRA.Load():
		return ""
	case spec.DeviceClass == AnyClass:
		return driverClass(spec.Resource)
	}
	return cmp.Or(spec.DeviceClass, p.options().DeviceClass, driverClass(spec.Resource))
}

// driverClass returns the DeviceClass that NVIDIA's driver has for the devices of a resource.
func driverClass(resource string) string {
	if strings.HasPrefix(resource, migPrefix) {
		return dra.MIGClass
	}
	return dra.GPUClass
}

func isDriverClass(class string) bool { return class == dra.GPUClass || class == dra.MIGClass }

// ClassChooser says which DeviceClass a slave pod would use. [Pool] implements it.
type ClassChooser interface{ DeviceClass(Spec) string }

// CheckSupported fails if the spec names a DeviceClass and the node uses the device plugin.
func CheckSupported(node ClassChooser, asked Spec) error {
	if asked.DeviceClass != "" && node.DeviceClass(asked) == "" {
		return api.Errorf(api.ErrUnsupported, "this node uses the device plugin, which has no DeviceClasses: ask without one")
	}
	return nil
}

// ResourceFor returns the resource name to reserve. If the request names none, its DeviceClass may settle which it is.
// That is only possible for the driver's own classes: the others have CEL selectors, which only the scheduler evaluates.
func ResourceFor(node ClassChooser, asked Spec, devices []Device) (string, error) {
	class := node.DeviceClass(asked)
	ofClass := slices.DeleteFunc(slices.Clone(devices), func(d Device) bool { return driverClass(d.Resource) != class })
	if asked.Resource == "" && len(ofClass) > 0 {
		devices = ofClass
	}
	resource, err := chooseResource(asked.Resource, devices)
	if err != nil {
		return "", err
	}
	asked.Resource = resource
	if class = node.DeviceClass(asked); isDriverClass(class) && class != driverClass(resource) {
		return "", api.Errorf(api.ErrInvalid, "DeviceClass %s selects no %s: ask for class %s, or for another resource", class, resource, driverClass(resource))
	}
	return resource, nil
}

// chooseResource returns the resource name to reserve. asked may be empty if the devices have only one.
func chooseResource(asked string, devices []Device) (string, error) {
	var names []string
	for _, d := range devices {
		names = append(names, d.Resource)
	}
	slices.Sort(names)
	switch names = slices.Compact(names); {
	case len(names) == 0:
		return "", api.Errorf(api.ErrUnavailable, "no GPU answers the driver: check nvidia-smi and dmesg on the node")
	case slices.Contains(names, asked):
		return asked, nil
	case asked != "":
		return "", api.Errorf(api.ErrInvalid, "resource %.80q is not on offer: choose one of %s", asked, strings.Join(names, ", "))
	case len(names) > 1:
		return "", api.Errorf(api.ErrInvalid, "this node offers several resources (%s): choose one with --resource, or with \"resource\" on the socket", strings.Join(names, ", "))
	}
	return names[0], nil
}
