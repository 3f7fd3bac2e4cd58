// Package config loads the daemon's settings from its defaults, its file, the environment and its flags.
package config

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/driverfiles"
)

// DefaultFile is read when it exists and --config does not name another file.
const DefaultFile = "/etc/gpuhotplug/config.toml"

// ErrHelp is returned by [Load] once it has printed the usage that --help asked for.
var ErrHelp = flag.ErrHelp

// Config holds the daemon's settings. Its paths are absolute, and have no unix:// prefix.
type Config struct {
	Socket     string
	StateDir   string
	Kubeconfig string
	LogLevel   slog.Level
	SlavePod   SlavePod
	// MetricsAddress is an IP address and a port, or empty for no metrics.
	MetricsAddress string

	SelfService SelfService
	OnDemand    OnDemand
	Chargeback  Chargeback
	// DriverFiles are the groups that every container gets, and DriverCapabilities are the groups that a container can request.
	DriverFiles, DriverCapabilities driverfiles.Groups

	// The daemon discovers each of these that is empty.
	CRISocket, DockerSocket, KubeletDir, NVMLLibrary string

	// File is the file that was read, or empty.
	File string

	// Version, CheckConfig, Thaw and Doctor each ask the daemon to do one thing and exit.
	Version, CheckConfig, Thaw, Doctor bool
	// ThawOnEOF makes Thaw wait until stdin is closed.
	ThawOnEOF bool
	// DoctorPod is the NAMESPACE/NAME of a pod that Doctor also checks.
	DoctorPod string
}

// SlavePod configures the pods that hold reservations.
type SlavePod struct {
	CPU, Memory   resource.Quantity
	SchedulerName string
	// Image is empty for the node's sandbox image.
	Image string
	// DeviceClass is empty for the DRA driver's own classes.
	DeviceClass string
	// Priority is [PriorityFixed] or [PriorityTarget].
	Priority string
}

// The priorities that a slave pod can have.
const (
	// PriorityFixed is the PriorityClass gpuhotplug, which neither preempts nor is preempted.
	PriorityFixed = "fixed"
	// PriorityTarget is the priority and the preemption policy of the pod that gets the GPU.
	PriorityTarget = "target"
)

func defaults() Config {
	return Config{
		Socket:     api.DefaultSocket,
		StateDir:   "/var/lib/gpuhotplug",
		Kubeconfig: "/etc/gpuhotplug/kubeconfig",
		LogLevel:   slog.LevelInfo,
		SlavePod:   SlavePod{CPU: resource.MustParse("50m"), Memory: resource.MustParse("32Mi"), SchedulerName: "default-scheduler", Priority: PriorityFixed},

		SelfService:        selfServiceDefaults(),
		OnDemand:           onDemandDefaults(),
		DriverFiles:        driverfiles.Compute,
		DriverCapabilities: driverfiles.All,
	}
}

// Load reads the settings. args are the command line without the program's name. Each source overrides the
// one before it: defaults, the file, GPUHOTPLUG_SOCKET, flags. Only --help writes to stderr.
func Load(args []string, stderr io.Writer) (Config, error) {
	return load(args, stderr, DefaultFile)
}

func load(args []string, stderr io.Writer, defaultFile string) (Config, error) {
	c := defaults()
	flags := c.flags(stderr, defaultFile)
	switch err := flags.Parse(args); {
	case errors.Is(err, pflag.ErrHelp):
		return Config{}, ErrHelp
	case err != nil:
		return Config{}, fmt.Errorf("%w; see `gpuhotplugd --help`", err)
	case flags.NArg() > 0:
		return Config{}, fmt.Errorf("unexpected argument %q: gpuhotplugd takes only flags; use gpuhotplugctl for commands", flags.Arg(0))
	case c.Version:
		return c, nil
	}

	c.Doctor = c.Doctor || flags.Changed("doctor-pod")
	c.Thaw = c.Thaw || c.ThawOnEOF

	switch err := c.readFile(); {
	case errors.Is(err, fs.ErrNotExist) && !flags.Changed("config"):
		c.File = ""
	case c.Thaw && !c.CheckConfig && !c.Doctor:
		// Ignore a bad file: it also keeps the daemon from restarting, so nothing else would thaw the container.
	case err != nil:
		return Config{}, err
	}
	if socket := os.Getenv("GPUHOTPLUG_SOCKET"); socket != "" && !flags.Changed("socket") {
		if err := socketPath(&c.Socket)(socket); err != nil {
			return Config{}, fmt.Errorf("GPUHOTPLUG_SOCKET: %w", err)
		}
	}
	for _, s := range c.settings() {
		if given := flags.Lookup(s.flag()); given.Changed {
			if err := s.set(given.Value.String()); err != nil {
				return Config{}, fmt.Errorf("--%s: %w", s.flag(), err)
			}
		}
	}
	return c, nil
}

func (c *Config) flags(stderr io.Writer, defaultFile string) *pflag.FlagSet {
	flags := pflag.NewFlagSet("gpuhotplugd", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.SortFlags = false
	flags.Usage = func() {
		_, _ = fmt.Fprintf(stderr, "Usage: gpuhotplugd [flags]\n\n"+
			"Gives running containers GPUs, and takes them back. Flags override the config file.\n\n%s", flags.FlagUsages())
	}
	flags.StringVar(&c.File, "config", defaultFile, "TOML `file` with the settings; the default file may be missing")
	for _, s := range c.settings() {
		flags.String(s.flag(), s.value, s.usage)
	}
	flags.BoolVar(&c.CheckConfig, "check-config", false, "check the settings, and exit")
	flags.BoolVar(&c.Doctor, "doctor", false, "print the checks of gpuhotplugctl doctor as JSON, change nothing, and exit")
	flags.StringVar(&c.DoctorPod, "doctor-pod", "", "`NAMESPACE/NAME` of a pod to check as well; implies --doctor")
	flags.BoolVar(&c.Thaw, "thaw", false, "thaw any container that a killed daemon left frozen, and exit")
	flags.BoolVar(&c.ThawOnEOF, "thaw-on-eof", false, "wait until stdin is closed, and then do the same as --thaw")
	flags.BoolVar(&c.Version, "version", false, "print the version, and exit")
	return flags
}

// DriverFileSettings returns the settings that say which of the driver's files containers get.
func (c Config) DriverFileSettings() driverfiles.Settings {
	return driverfiles.Settings{Groups: c.DriverFiles, Optional: c.DriverCapabilities, NVML: c.NVMLLibrary}
}
