package cli

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// This file defines the flags that several commands share.

func addRequestID(cmd *cobra.Command, id *string) {
	cmd.Flags().StringVar(id, "request-id", "", "`ID` that makes the request safe to repeat (default: a random ID)")
}

func addPodFlags(cmd *cobra.Command, namespace, container *string, containerUsage string) {
	cmd.Flags().StringVarP(namespace, "namespace", "n", "", "the pod's `namespace` (default \"default\")")
	cmd.Flags().StringVarP(container, "container", "c", "", containerUsage)
}

func addReservationFlags(cmd *cobra.Command, resource, deviceClass *string, gang, dryRun *bool) {
	flags := cmd.Flags()
	flags.StringVar(resource, "resource", "", "`name` of the GPU resource, if the node advertises several")
	flags.StringVar(deviceClass, "device-class", "", "`name` of the DeviceClass to claim the GPUs from, on a node with DRA")
	flags.BoolVar(gang, "gang", false, "reserve the GPUs together, and detach them together; the device plugin picks well-connected ones")
	addDryRun(cmd, dryRun)
}

func addDryRun(cmd *cobra.Command, dryRun *bool) {
	cmd.Flags().BoolVar(dryRun, "dry-run", false, "run the checks, show what would happen, and change nothing")
}

const allNamespacesFlag = "all-namespaces"

func addAllNamespaces(cmd *cobra.Command) {
	cmd.Flags().BoolP(allNamespacesFlag, "A", false, "show all namespaces, which is the default")
}

// addLeaseFlags also adds --ttl and --idle, which the caller reads with console.OptionalDuration.
func addLeaseFlags(cmd *cobra.Command, wait *api.Duration, policy *api.IdlePolicy) {
	flags := cmd.Flags()
	flags.DurationVar((*time.Duration)(wait), "wait", 0, "wait in the queue for up to this long if too few GPUs are free")
	flags.Duration("ttl", 0, "take the GPUs back after this long, and kill the processes that hold them")
	flags.Duration("idle", 0, "take a GPU back once it has been idle for this long")
	flags.StringVar((*string)(policy), "idle-policy", "", "`policy` that defines idle: unheld (default), when no process holds the GPU; or compute, when nothing computes on it. compute kills the holders, unless one is the container's main process or has no CUDA context")
}

func addGPUFilter(cmd *cobra.Command, gpus *[]string) {
	cmd.Flags().StringArrayVar(gpus, "gpu", nil, "select only this `GPU`: a UUID, a UUID prefix, an index or a PCI bus ID; repeat the flag, or separate values with commas")
}

// addForceFlags also adds --grace, which the caller reads with console.OptionalDuration.
func addForceFlags(cmd *cobra.Command, force *bool) {
	cmd.Flags().BoolVar(force, "force", false, "kill the container's processes that hold the GPUs")
	cmd.Flags().Duration("grace", 10*time.Second, "time between SIGTERM and SIGKILL, with --force")
}
