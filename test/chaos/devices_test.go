package chaos

import (
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// The node has whole GPUs, and one more GPU that is split into MIG devices. The split GPU has the last index, and so the minor 0.
const (
	wholeGPUs  = 4
	migDevices = 3

	migResource = corev1.ResourceName("nvidia.com/mig-1g.10gb")
	migParent   = "nvidia0"
)

// device is something that the node allocates: a whole GPU or a MIG device.
type device struct {
	uuid     string
	resource corev1.ResourceName
	// files are the names of the device files that belong to this device alone.
	files []string
}

func devices() (all []device) {
	for index := range wholeGPUs {
		all = append(all, device{gpuUUID(index), testnode.GPUResource, []string{fmt.Sprint("nvidia", wholeGPUs-index)}})
	}
	for instance := range migDevices {
		files := []string{fmt.Sprint("nvidia-cap", capMinor(instance)), fmt.Sprint("nvidia-cap", capMinor(instance)+1)}
		all = append(all, device{migUUID(instance), migResource, files})
	}
	return all
}

func gpuUUID(index int) string { return fmt.Sprintf("GPU-%08[1]d-0000-4000-8000-%012[1]d", index) }

func migUUID(instance int) string {
	return fmt.Sprintf("MIG-%08[1]d-0000-5000-8000-%012[1]d", instance)
}

// capMinor returns the minor that the driver gives to a GPU instance of the GPU with the minor 0.
// The instance's first compute instance has the next minor.
func capMinor(instance int) int { return 3 + 9*instance }

// splitLastGPU creates the MIG devices, and waits until the node advertises them.
func splitLastGPU(n *testnode.Node) {
	var migs, minors strings.Builder
	var files []string
	for instance := range migDevices {
		fmt.Fprintf(&migs, "%s %s %d 0 1\n", migUUID(instance), gpuUUID(wholeGPUs), instance)
		fmt.Fprintf(&minors, "gpu0/gi%[1]d/access %[2]d\ngpu0/gi%[1]d/ci0/access %[3]d\n", instance, capMinor(instance), capMinor(instance)+1)
		files = append(files, devices()[wholeGPUs+instance].files...)
	}
	// The node's /proc/devices is a plain file. No driver may own the major, or an open would reach that driver.
	n.Sh(`devices=$(cat /proc/devices) major=508
		while grep -q "^$major " /proc/devices; do major=$((major - 1)); done
		printf '%s\n' "$devices" | sed "/^Character/a $major nvidia-caps" >/proc/devices
		mkdir /proc/driver/nvidia-caps /dev/nvidia-caps
		for file; do mknod -m 444 "/dev/nvidia-caps/$file" c "$major" "${file#nvidia-cap}"; done`, files...)
	n.WriteFile("/proc/driver/nvidia-caps/mig-minors", "config 1\nmonitor 2\n"+minors.String())
	n.WriteFile("/etc/nvml-standin/migs", migs.String())
	n.WriteFile("/etc/nvml-standin-plugin/migs", migs.String())
	if !n.UsesDRA() {
		n.Sh(`mkdir -p "$1"; printf '[Service]\nEnvironment=MIG_STRATEGY=mixed\n' >"$1/mig.conf"
			systemctl daemon-reload`, "/etc/systemd/system/nvidia-device-plugin.service.d")
	}
	n.Exec("systemctl", "restart", n.AllocatorUnit())
	n.Await("the node advertises the MIG devices", func() error {
		counts, err := n.Allocatable()
		if counts[string(testnode.GPUResource)] != wholeGPUs || counts[string(migResource)] != migDevices {
			return errors.Join(err, fmt.Errorf("it has %v", counts))
		}
		return err
	})
}
