//go:build bench

package bench

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

const daemonCgroup = "system.slice/" + testnode.Daemon + ".service"

// component is a service of the node that an operation waits for, or competes with.
type component struct {
	name    string
	cgroups []string
}

func components() []component {
	return []component{
		{"daemon", []string{daemonCgroup}},
		{"control plane", services("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager")},
		{"kubelet and plugin", services("kubelet", testnode.DevicePluginUnit, testnode.DRADriverUnit)},
		{"runtime", services("containerd")},
		{"systemd", []string{"init.scope"}},
	}
}

func services(names ...string) (cgroups []string) {
	for _, name := range names {
		cgroups = append(cgroups, "system.slice/"+name+".service")
	}
	return cgroups
}

// usage is the CPU time of each component.
type usage map[string]time.Duration

func (b *bench) usage() usage {
	// A node runs only one of NVIDIA's units, and the daemon's unit has no cgroup while the chart's daemon runs.
	optional := services(testnode.DevicePluginUnit, testnode.DRADriverUnit, testnode.Daemon)
	used := usage{}
	for _, c := range components() {
		for _, cgroup := range c.cgroups {
			if _, err := os.Stat(b.Path("/sys/fs/cgroup/" + cgroup)); err == nil || !slices.Contains(optional, cgroup) {
				used[c.name] += b.cpuTime(cgroup)
			}
		}
	}
	return used
}

func (u usage) sum() (all time.Duration) {
	for _, used := range u {
		all += used
	}
	return all
}

// cpuTime reads a cgroup, which is more precise than the ticks in /proc and includes threads that have ended.
func (b *bench) cpuTime(cgroup string) time.Duration {
	return time.Duration(b.number(b.read(b.Path("/sys/fs/cgroup/"+cgroup+"/cpu.stat")), "usage_usec")) * time.Microsecond
}

// recordCPU adds to an operation's profile what the components have used since before.
func (b *bench) recordCPU(name string, before usage) {
	for component, used := range b.usage() {
		b.add(cpuOf(name, component), used-before[component])
	}
}

func cpuOf(name, component string) string { return name + ": CPU of " + component }

// profile shows which components used the CPU during an operation. It reports means, since medians do not add up.
func (r *results) profile(name string) []row {
	if len(r.times[name]) == 0 {
		return nil
	}
	var parts []string
	var sum time.Duration
	for _, c := range components() {
		used := r.times[cpuOf(name, c.name)].mean()
		parts, sum = append(parts, c.name+" "+milliseconds(used)), sum+used
	}
	return []row{{
		measure: name + ": mean CPU", figure: strings.Join(parts, ", "),
		ratio: fmt.Sprintf("%.2f of %d cores", float64(sum)/float64(r.times[name].mean()), runtime.NumCPU()),
	}}
}
