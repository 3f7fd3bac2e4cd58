// Package advice words the parts of messages that several packages share. Its next steps fit the way that the daemon was installed:
// from a package, or by the Helm chart.
package advice

import "os"

// PodVariable is the environment variable in which the chart passes the name of the daemon's pod.
const PodVariable = "GPUHOTPLUG_POD"

const kubectl = "kubectl -n gpuhotplug-system "

// Pod returns the name of the chart's pod that this process runs in, or "" outside such a pod.
func Pod() string { return os.Getenv(PodVariable) }

func choose(systemd, chart string) string {
	if Pod() != "" {
		return chart
	}
	return systemd
}

// Logs returns the command that shows the daemon's log, in backquotes.
func Logs() string { return choose("`journalctl -u gpuhotplugd`", "`"+kubectl+"logs "+Pod()+"`") }

// Restart returns the command that restarts the daemon, in backquotes.
func Restart() string {
	return choose("`systemctl restart gpuhotplugd`", "`"+kubectl+"delete pod "+Pod()+"`")
}

// Settings names the place where the daemon's settings are changed.
func Settings() string { return choose("the config file", "the chart's `config` values") }

// Apply returns the command that applies a changed setting that needs a restart, in backquotes.
func Apply() string { return choose(Restart(), "`helm upgrade`") }

// Setup says how to repair the cluster's objects and the daemon's credential.
func Setup() string {
	return choose("run `gpuhotplugctl setup` on this node, as a cluster admin",
		"run `helm upgrade` on the gpuhotplug release, or `gpuhotplugctl setup` if that created the cluster's objects")
}

// SetupSelfService says how to get the permissions that self-service needs.
func SetupSelfService() string {
	return choose("run `gpuhotplugctl setup --self-service` on this node, as a cluster admin",
		"run `helm upgrade` on the gpuhotplug release")
}

// NewCredential says how to replace a credential that the API server does not accept.
func NewCredential() string { return choose(Setup(), "run "+Restart()+" to get a new token") }

// Stop says how to stop another daemon, given the name of its pod, or "" for the systemd unit.
func Stop(pod string) string {
	if pod == "" {
		return "stop it with `systemctl disable --now gpuhotplugd`"
	}
	return "keep the Helm chart's pod " + pod + " off this node with the label gpuhotplug.io/daemonset=false"
}
