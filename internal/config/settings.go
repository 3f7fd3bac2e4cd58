package config

import (
	"fmt"
	"log/slog"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/driverfiles"
)

// setting is a key in the config file, and the flag of the same name.
type setting struct {
	key string
	// value is the current value, as a user would write it.
	value string
	set   setter
	usage string
}

type setter func(text string) error

func (s setting) flag() string { return strings.NewReplacer("_", "-", ".", "-").Replace(s.key) }

func (c *Config) settings() []setting {
	return append([]setting{
		{"socket", c.Socket, socketPath(&c.Socket), "`path` to listen on; also GPUHOTPLUG_SOCKET"},
		{"state_dir", c.StateDir, path(&c.StateDir), "`directory` for the ledger and the chargeback records"},
		{"kubeconfig", c.Kubeconfig, path(&c.Kubeconfig), "`file` with the credential that gpuhotplugctl setup wrote"},
		{"cri_socket", c.CRISocket, optional(&c.CRISocket, socketPath), "`path` of the container runtime's socket (default: the socket that the kubelet uses)"},
		{"docker_socket", c.DockerSocket, optional(&c.DockerSocket, socketPath), "`path` of Docker's socket, behind dockershim or cri-dockerd (default: the socket that the shim uses)"},
		{"kubelet_dir", c.KubeletDir, optional(&c.KubeletDir, path), "the kubelet's root `directory` (default: the directory that the running kubelet uses)"},
		{"nvml_library", c.NVMLLibrary, optional(&c.NVMLLibrary, path), "`path` of libnvidia-ml.so.1 (default: the GPU Operator's or the host's)"},
		{"driver_files", c.DriverFiles.String(), groups(&c.DriverFiles), "`groups` of the driver's files that containers get: none, or some of compute,video,graphics"},
		{"driver_capabilities", c.DriverCapabilities.String(), groups(&c.DriverCapabilities), "additional `groups` that a container can request with NVIDIA_DRIVER_CAPABILITIES"},
		{"log_level", strings.ToLower(c.LogLevel.String()), level(&c.LogLevel), "`level`: debug, info, warn or error"},
		{"metrics_address", c.MetricsAddress, optional(&c.MetricsAddress, listenAddress), "`port` on loopback, or IP:PORT, at which to serve Prometheus metrics (default: none)"},
		{"slave_pod.cpu", c.SlavePod.CPU.String(), cpu(&c.SlavePod.CPU), "CPU `quantity` of each slave pod, above 0 and below 1"},
		{"slave_pod.memory", c.SlavePod.Memory.String(), memory(&c.SlavePod.Memory), "memory `quantity` of each slave pod, from 16Mi to 16Gi"},
		{"slave_pod.scheduler_name", c.SlavePod.SchedulerName, schedulerName(&c.SlavePod.SchedulerName), "`name` of the scheduler that places slave pods"},
		{"slave_pod.image", c.SlavePod.Image, image(&c.SlavePod.Image), "`image` of slave pods (default: the node's sandbox image)"},
		{"slave_pod.device_class", c.SlavePod.DeviceClass, optional(&c.SlavePod.DeviceClass, deviceClass), "`name` of the DeviceClass for requests that name none, on a node with DRA (default: the driver's own class)"},
		{"slave_pod.priority", c.SlavePod.Priority, priority(&c.SlavePod.Priority), "`priority` of slave pods: fixed, or target for that of the pod that gets the GPU"},
	}, slices.Concat(c.SelfService.settings(), c.OnDemand.settings(), c.Chargeback.settings())...)
}

// optional also accepts an empty text, which leaves the setting unset.
func optional(dst *string, kind func(*string) setter) setter {
	return func(text string) error {
		if text == "" {
			*dst = ""
			return nil
		}
		return kind(dst)(text)
	}
}

func path(dst *string) setter {
	return func(text string) error {
		if !filepath.IsAbs(text) {
			return fmt.Errorf("%.80q is not an absolute path: start it with /", text)
		}
		if strings.TrimSpace(text) != text || strings.ContainsFunc(text, unicode.IsControl) {
			return fmt.Errorf("%.80q has a control character or ends in a space: remove it", text)
		}
		*dst = filepath.Clean(text)
		return nil
	}
}

func socketPath(dst *string) setter {
	const longest = 107 // This is the size of sun_path without the final NUL.
	return func(text string) error {
		if text = strings.TrimPrefix(text, "unix://"); len(filepath.Clean(text)) > longest {
			return fmt.Errorf("a socket's path has at most %d bytes: use a shorter path, or a symlink", longest)
		}
		return path(dst)(text)
	}
}

func groups(dst *driverfiles.Groups) setter {
	return func(text string) (err error) {
		*dst, err = driverfiles.ParseGroups(text)
		return err
	}
}

func level(dst *slog.Level) setter {
	return func(text string) error {
		if strings.ContainsAny(text, "+-") || dst.UnmarshalText([]byte(text)) != nil {
			return fmt.Errorf("%.80q is not a log level: use debug, info, warn or error", text)
		}
		return nil
	}
}

func cpu(dst *resource.Quantity) setter {
	return func(text string) error {
		// ParseQuantity takes minutes to parse a large exponent, so only these forms are passed to it.
		plain := regexp.MustCompile(`^[0-9.]{1,12}m?$`).MatchString(text)
		if plain {
			// A whole CPU would be given a core of its own by the kubelet's static CPU policy.
			// MilliValue rounds up, as the API server does.
			if q, err := resource.ParseQuantity(text); err == nil && q.Sign() > 0 && q.MilliValue() < 1000 {
				*dst = *resource.NewMilliQuantity(q.MilliValue(), resource.DecimalSI)
				return nil
			}
		}
		return fmt.Errorf(`%.80q is not a quantity of CPU above 0 and below 1: write it like "50m" or "0.05"`, text)
	}
}

func memory(dst *resource.Quantity) setter {
	// The OCI runtime starts under this limit. The bounds also catch "32" and "32m", which are bytes and millibytes.
	const least, most = 16 << 20, 16 << 30
	return func(text string) error {
		// As with the CPU, no exponent is passed to ParseQuantity.
		if regexp.MustCompile(`^[0-9.]{1,12}(Ki|Mi|Gi|k|M|G)?$`).MatchString(text) {
			if q, err := resource.ParseQuantity(text); err == nil && q.CmpInt64(least) >= 0 && q.CmpInt64(most) <= 0 {
				*dst = *resource.NewQuantity(q.Value(), q.Format) // The API server warns about fractions of a byte.
				return nil
			}
		}
		return fmt.Errorf(`%.80q is not a quantity of memory from 16Mi to 16Gi: write it like "32Mi"`, text)
	}
}

func schedulerName(dst *string) setter {
	return func(text string) error {
		if len(validation.IsDNS1123Subdomain(text)) > 0 {
			return fmt.Errorf(`%.80q is not a scheduler's name: write it as in a pod's schedulerName, like "default-scheduler"`, text)
		}
		*dst = text
		return nil
	}
}

func deviceClass(dst *string) setter {
	return func(text string) error {
		if len(validation.IsDNS1123Subdomain(text)) > 0 {
			return fmt.Errorf(`%.80q is not the name of a DeviceClass: write it as "kubectl get deviceclasses" does, like "gpu.nvidia.com"`, text)
		}
		*dst = text
		return nil
	}
}

func image(dst *string) setter {
	return func(text string) error {
		if strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' }) {
			return fmt.Errorf(`%.80q is not an image's name: write it like "registry.example/pause:3.10"`, text)
		}
		*dst = text
		return nil
	}
}

func priority(dst *string) setter {
	return func(text string) error {
		if *dst = strings.ToLower(text); *dst != PriorityFixed && *dst != PriorityTarget {
			return fmt.Errorf("%.80q is not a priority of slave pods: use %q or %q", text, PriorityFixed, PriorityTarget)
		}
		return nil
	}
}
