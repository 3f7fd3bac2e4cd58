package cli

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// The flags that several commands have.

func addRequestID(cmd *cobra.Command, id *string) {
	cmd.Flags().StringVar(id, "request-id", "", "`ID` that makes a repeated request happen once (default: a random one)")
}

func addPod(cmd *cobra.Command, namespace, container *string, containerUsage string) {
	cmd.Flags().StringVarP(namespace, "namespace", "n", "", "the pod's `namespace` (default \"default\")")
	cmd.Flags().StringVarP(container, "container", "c", "", containerUsage)
}

func addChoice(cmd *cobra.Command, resource *string, gang, dryRun *bool) {
	flags := cmd.Flags()
	flags.StringVar(resource, "resource", "", "the `name` under which the node offers the GPUs, if it has several")
	flags.BoolVar(gang, "gang", false, "reserve the GPUs together, so that they are well connected; they also leave together")
	flags.BoolVar(dryRun, "dry-run", false, "run the checks, say what would happen, and change nothing")
}

// addLoan also adds ttl and idle, which givenDuration reads.
func addLoan(cmd *cobra.Command, wait *api.Duration, policy *api.IdlePolicy) {
	flags := cmd.Flags()
	flags.DurationVar((*time.Duration)(wait), "wait", 0, "queue for this long if too few GPUs are free")
	flags.Duration("ttl", 0, "take the GPUs back after this long, and end the processes that hold them")
	flags.Duration("idle", 0, "take a GPU back once it has been idle for this long")
	flags.StringVar((*string)(policy), "idle-policy", "", "`policy` for --idle: unheld, when no process holds it (default); or compute, when it does not compute, which ends its holders")
}

func addOnlyGPUs(cmd *cobra.Command, gpus *[]string) {
	cmd.Flags().StringArrayVar(gpus, "gpu", nil, "only this `GPU`: a UUID, a UUID prefix, an index or a PCI bus ID; repeat it, or separate with commas")
}

// addForce also adds grace, which givenDuration reads.
func addForce(cmd *cobra.Command, force *bool) {
	cmd.Flags().BoolVar(force, "force", false, "end the container's processes that hold the GPUs")
	cmd.Flags().Duration("grace", 10*time.Second, "time between SIGTERM and SIGKILL, with --force")
}

// givenDuration returns nil for a flag that was left out, so that 0 is not taken for that.
func givenDuration(cmd *cobra.Command, name string) *api.Duration {
	value, err := cmd.Flags().GetDuration(name)
	if err != nil || !cmd.Flags().Changed(name) {
		return nil
	}
	return new(api.Duration(value))
}
